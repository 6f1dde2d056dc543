"""The allowlist of graph operations. None of them runs Python, accesses a file or uses the network."""

import re
from collections.abc import Set

from tfrobust.backends.tensorflow.loading.safety import create_unsafe_content_error
from tfrobust.core.errors import format_list

_OP_GROUPS = (
    # Constants, control flow and calls. The functions that these call are checked too.
    """Const Placeholder PlaceholderV2 PlaceholderWithDefault Identity IdentityN NoOp Snapshot DeepCopy StopGradient
    PreventGradient GuaranteeConst EnsureShape Assert CheckNumerics CheckNumericsV2 If StatelessIf While StatelessWhile
    Case StatelessCase For MapDefun PartitionedCall StatefulPartitionedCall BatchFunction SymbolicGradient DeviceIndex
    FakeParam ToBool Switch RefSwitch Merge RefMerge Enter RefEnter Exit RefExit NextIteration RefNextIteration
    RefIdentity LoopCond ControlTrigger OptionalFromValue OptionalGetValue OptionalHasValue OptionalNone""",
    # Variables and tables, in memory.
    """VarHandleOp Variable VariableV2 VariableShape VarIsInitializedOp IsVariableInitialized ReadVariableOp
    DisableCopyOnRead Assign AssignAdd AssignSub AssignVariableOp AssignAddVariableOp AssignSubVariableOp ResourceGather
    ResourceGatherNd ResourceScatterAdd ResourceScatterDiv ResourceScatterMax ResourceScatterMin ResourceScatterMul
    ResourceScatterSub ResourceScatterUpdate ResourceScatterNdAdd ResourceScatterNdMax ResourceScatterNdMin
    ResourceScatterNdSub ResourceScatterNdUpdate ResourceStridedSliceAssign StridedSliceAssign ScatterAdd ScatterSub
    ScatterUpdate ScatterNdAdd ScatterNdSub ScatterNdUpdate HashTable HashTableV2 MutableHashTableV2 InitializeTable
    InitializeTableV2 LookupTableExportV2 LookupTableFind LookupTableFindV2 LookupTableImportV2 LookupTableInsertV2
    LookupTableRemoveV2 LookupTableSize LookupTableSizeV2""",
    # Training steps, which a model may contain in addition to its signatures.
    """ApplyAdam ApplyGradientDescent ApplyMomentum ApplyRMSProp SoftmaxCrossEntropyWithLogits
    SparseSoftmaxCrossEntropyWithLogits CTCLoss CTCLossV2 CTCGreedyDecoder CTCBeamSearchDecoder InTopK InTopKV2
    L2Loss""",
    # Shapes and indexing.
    """BatchToSpace BatchToSpaceND Bitcast BroadcastArgs BroadcastGradientArgs BroadcastTo Cast Concat ConcatOffset
    ConcatV2 ConjugateTranspose DataFormatDimMap DataFormatVecPermute DepthToSpace Diag DiagPart DynamicPartition
    DynamicStitch ParallelDynamicStitch Empty ExpandDims Fill Gather GatherNd GatherV2 InplaceAdd InplaceSub
    InplaceUpdate InvertPermutation LinSpace ListDiff LowerBound UpperBound MirrorPad OneHot OnesLike ZerosLike Pack Pad
    PadV2 ParallelConcat Range Rank Reshape Reverse ReverseSequence ReverseV2 Roll ScatterNd Select SelectV2 Shape
    ShapeN Size Slice SpaceToBatch SpaceToBatchND SpaceToDepth Split SplitV Squeeze StridedSlice TensorScatterAdd
    TensorScatterMax TensorScatterMin TensorScatterSub TensorScatterUpdate TensorStridedSliceUpdate Tile Transpose
    Unique UniqueV2 UniqueWithCounts UniqueWithCountsV2 Unpack UnravelIndex Where""",
    # Arithmetic.
    """Abs AccumulateNV2 Acos Acosh Add AddN AddV2 Angle ApproximateEqual Asin Asinh Atan Atan2 Atanh BesselI0 BesselI0e
    BesselI1 BesselI1e BesselJ0 BesselJ1 BesselK0 BesselK0e BesselK1 BesselK1e BesselY0 BesselY1 Betainc BitwiseAnd
    BitwiseOr BitwiseXor Bucketize Ceil ClipByValue Complex ComplexAbs Conj Cos Cosh Cross Dawsn Digamma Div DivNoNan
    Equal Erf Erfc Erfinv Exp Expint Expm1 Floor FloorDiv FloorMod FresnelCos FresnelSin Greater GreaterEqual Igamma
    Igammac Imag Inv Invert IsFinite IsInf IsNan LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot
    LogicalOr Maximum Minimum Mod Mul MulNoNan Ndtri Neg NextAfter NotEqual Polygamma PopulationCount Pow Real RealDiv
    Reciprocal RightShift Rint Round Rsqrt Sign Sin Sinh Spence Sqrt Square SquaredDifference Sub Tan TruncateDiv
    TruncateMod Xdivy Xlog1py Xlogy Zeta""",
    # Reductions.
    """All Any ApproxTopK ArgMax ArgMin Bincount DenseBincount Cumprod Cumsum CumulativeLogsumexp EuclideanNorm
    HistogramFixedWidth IsotonicRegression Max Mean Min NthElement Prod SegmentMax SegmentMaxV2 SegmentMean SegmentMin
    SegmentMinV2 SegmentProd SegmentProdV2 SegmentSum SegmentSumV2 Sum TopK TopKV2 UnsortedSegmentMax UnsortedSegmentMin
    UnsortedSegmentProd UnsortedSegmentSum""",
    # Linear algebra and signals.
    """BandedTriangularSolve BatchMatMul BatchMatMulV2 BatchMatMulV3 Cholesky Eig Einsum LogMatrixDeterminant Lu MatMul
    MatrixBandPart MatrixDeterminant MatrixDiag MatrixDiagV2 MatrixDiagV3 MatrixDiagPart MatrixDiagPartV2
    MatrixDiagPartV3 MatrixInverse MatrixLogarithm MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3 MatrixSolve
    MatrixSolveLs MatrixSquareRoot MatrixTriangularSolve Qr SelfAdjointEigV2 Svd TridiagonalMatMul TridiagonalSolve FFT
    FFT2D FFT3D FFTND IFFT IFFT2D IFFT3D IFFTND IRFFT IRFFT2D IRFFT3D IRFFTND RFFT RFFT2D RFFT3D RFFTND AudioSpectrogram
    Mfcc""",
    # Neural networks.
    """AvgPool AvgPool3D BatchNormWithGlobalNormalization BiasAdd BiasAddV1 BlockLSTM BlockLSTMV2 LSTMBlockCell
    GRUBlockCell Conv Conv2D Conv3D CudnnRNN CudnnRNNV2 CudnnRNNV3 CudnnRNNCanonicalToParams CudnnRNNParamsToCanonical
    DepthwiseConv2dNative Dilation2D Elu FractionalAvgPool FractionalMaxPool FusedBatchNorm FusedBatchNormV2
    FusedBatchNormV3 FusedPadConv2D FusedResizeAndPadConv2D LRN LeakyRelu LogSoftmax MaxPool MaxPool3D MaxPoolV2
    MaxPoolWithArgmax Relu Relu6 Selu Sigmoid Softmax Softplus Softsign Tanh""",
    # Gradients.
    """AvgPool3DGrad AvgPoolGrad BiasAddGrad Conv2DBackpropFilter Conv2DBackpropFilterV2 Conv2DBackpropInput
    Conv2DBackpropInputV2 Conv3DBackpropFilterV2 Conv3DBackpropInputV2 CropAndResizeGradBoxes CropAndResizeGradImage
    CudnnRNNBackprop CudnnRNNBackpropV2 CudnnRNNBackpropV3 DepthwiseConv2dNativeBackpropFilter
    DepthwiseConv2dNativeBackpropInput Dilation2DBackpropFilter Dilation2DBackpropInput EluGrad
    FakeQuantWithMinMaxArgsGradient FakeQuantWithMinMaxVarsGradient FakeQuantWithMinMaxVarsPerChannelGradient
    FractionalAvgPoolGrad FractionalMaxPoolGrad FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3 IgammaGradA
    InvGrad LRNGrad LeakyReluGrad MaxPool3DGrad MaxPoolGrad MaxPoolGradGrad MaxPoolGradV2 MaxPoolGradWithArgmax
    MirrorPadGrad QuantizeAndDequantizeV4Grad RandomGammaGrad ReciprocalGrad Relu6Grad ReluGrad ResizeBicubicGrad
    ResizeBilinearGrad ResizeNearestNeighborGrad RsqrtGrad ScaleAndTranslateGrad SeluGrad SigmoidGrad SoftplusGrad
    SoftsignGrad SqrtGrad StridedSliceGrad TanhGrad""",
    # Quantization.
    """Dequantize FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel
    QuantizeAndDequantize QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4
    QuantizeDownAndShrinkRange QuantizeV2 QuantizedAdd QuantizedAvgPool QuantizedBiasAdd QuantizedConcat QuantizedConv2D
    QuantizedMatMul QuantizedMaxPool QuantizedMul QuantizedRelu QuantizedRelu6 QuantizedReshape QuantizedResizeBilinear
    RequantizationRange Requantize UniformDequantize UniformQuantize UniformQuantizedAdd UniformQuantizedClipByValue
    UniformQuantizedConvolution UniformQuantizedConvolutionHybrid UniformQuantizedDot UniformQuantizedDotHybrid
    UniformRequantize""",
    # Images, and their encodings as bytes in memory.
    """AdjustContrast AdjustContrastv2 AdjustHue AdjustSaturation CombinedNonMaxSuppression CropAndResize
    DecodeAndCropJpeg DecodeBmp DecodeGif DecodeImage DecodeJpeg DecodeJxl DecodePng DecodeWebP DrawBoundingBoxes
    DrawBoundingBoxesV2 EncodeJpeg EncodeJpegVariableQuality EncodePng ExtractGlimpse ExtractGlimpseV2
    ExtractImagePatches ExtractJpegShape ExtractVolumePatches HSVToRGB RGBToHSV ImageProjectiveTransformV2
    ImageProjectiveTransformV3 NonMaxSuppression NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4
    NonMaxSuppressionV5 ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ScaleAndTranslate""",
    # Strings.
    """AsString DecodeBase64 DecodeCSV DecodeCompressed DecodeJSONExample DecodePaddedRaw DecodeRaw EncodeBase64
    Fingerprint ParseExample ParseExampleV2 ParseSingleExample ParseTensor SerializeTensor ReduceJoin RegexFullMatch
    RegexReplace StaticRegexFullMatch StaticRegexReplace StringFormat StringJoin StringLength StringLower StringSplit
    StringSplitV2 StringStrip StringToHashBucket StringToHashBucketFast StringToHashBucketStrong StringToNumber
    StringUpper Substr UnicodeDecode UnicodeEncode UnicodeTranscode""",
    # Random numbers.
    """Multinomial ParameterizedTruncatedNormal RandomGamma RandomIndexShuffle RandomPoisson RandomPoissonV2
    RandomShuffle RandomStandardNormal RandomUniform RandomUniformInt RngReadAndSkip RngSkip SampleDistortedBoundingBox
    SampleDistortedBoundingBoxV2 SobolSample StatefulStandardNormal StatefulStandardNormalV2 StatefulTruncatedNormal
    StatefulUniform StatefulUniformFullInt StatefulUniformInt StatelessMultinomial StatelessParameterizedTruncatedNormal
    StatelessRandomBinomial StatelessRandomGammaV2 StatelessRandomGammaV3 StatelessRandomGetAlg
    StatelessRandomGetKeyCounter StatelessRandomGetKeyCounterAlg StatelessRandomNormal StatelessRandomNormalV2
    StatelessRandomPoisson StatelessRandomUniform StatelessRandomUniformFullInt StatelessRandomUniformFullIntV2
    StatelessRandomUniformInt StatelessRandomUniformIntV2 StatelessRandomUniformV2 StatelessSampleDistortedBoundingBox
    StatelessShuffle StatelessTruncatedNormal StatelessTruncatedNormalV2 TruncatedNormal""",
    # Lists, and sparse and ragged tensors.
    """EmptyTensorList TensorListConcat TensorListConcatLists TensorListConcatV2 TensorListElementShape
    TensorListFromTensor TensorListGather TensorListGetItem TensorListLength TensorListPopBack TensorListPushBack
    TensorListPushBackBatch TensorListReserve TensorListResize TensorListScatter TensorListScatterIntoExistingList
    TensorListScatterV2 TensorListSetItem TensorListSplit TensorListStack TensorArrayV3 TensorArrayCloseV3
    TensorArrayConcatV3 TensorArrayGatherV3 TensorArrayGradV3 TensorArrayReadV3 TensorArrayScatterV3 TensorArraySizeV3
    TensorArraySplitV3 TensorArrayWriteV3 StackV2 StackCloseV2 StackPopV2 StackPushV2 DenseToDenseSetOperation SparseAdd
    SparseConcat SparseDenseCwiseAdd SparseDenseCwiseDiv SparseDenseCwiseMul SparseFillEmptyRows SparseMatMul
    SparseReduceMax SparseReduceSum SparseReorder SparseReshape SparseSegmentMean SparseSegmentSqrtN SparseSegmentSum
    SparseSlice SparseSoftmax SparseTensorDenseAdd SparseTensorDenseMatMul SparseToDense RaggedBincount RaggedGather
    RaggedRange RaggedTensorFromVariant RaggedTensorToSparse RaggedTensorToTensor RaggedTensorToVariant""",
    # tf.data over tensors in memory, which an export uses to tolerate a file that fails to decode.
    """TensorDataset TensorSliceDataset MapDataset IgnoreErrorsDataset BatchDatasetV2 OptionsDataset ReduceDataset
    DatasetToSingleElement BatchDataset ParallelMapDatasetV2 ZipDataset RangeDataset ConcatenateDataset TakeDataset""",
    # XLA's own arithmetic, and the compiled programs of JAX, whose calls are checked below.
    """XlaCallModule
    XlaBroadcastHelper XlaConv XlaConvV2 XlaDequantize XlaDot XlaDotV2 XlaDynamicSlice XlaDynamicUpdateSlice
    XlaEinsum XlaGather XlaIf XlaKeyValueSort XlaOptimizationBarrier XlaPad XlaReduce XlaReducePrecision XlaReduceWindow
    XlaRemoveDynamicDimensionSize XlaRngBitGenerator XlaScatter XlaSelectAndScatter XlaSelfAdjointEig XlaSetBound
    XlaSetDynamicDimensionSize XlaSharding XlaSort XlaSvd XlaVariadicReduce XlaVariadicReduceV2 XlaVariadicSort
    XlaWhile""",
)
ALLOWED_OPS = frozenset(name for group in _OP_GROUPS for name in group.split())
# The allowed custom calls of a StableHLO program. Other targets can be any native code registered with XLA.
_ALLOWED_CUSTOM_CALLS = frozenset(
    {"shape_assertion", "Sharding", "ApproxTopK", "mhlo.erf", "mhlo.tan", "mhlo.topk"}
    | {f"stablehlo.dynamic_{name}" for name in ("reduce_window", "rng_bit_generator", "top_k", "approx_top_k")}
)


def require_allowed_ops(op_types: Set[str]) -> None:
    """Raises `InputError` if any of `op_types` is not in `ALLOWED_OPS`."""
    if disallowed := sorted(op_types - ALLOWED_OPS):
        raise create_unsafe_content_error(
            f"the operation{'s' if len(disallowed) > 1 else ''} {format_list(disallowed)}"
        )


def require_allowed_custom_calls(program: str) -> None:
    """Raises `InputError` if `program`, the text of a portable StableHLO module, has a disallowed custom call."""
    targets = set(re.findall(r'call_target_name = (?:#vhlo\.string_v1<")?([^"\s]*)', program))
    if re.search(r'(?<!"vhlo)\.custom_call', program):
        targets.add("a function that cannot be identified")
    if disallowed := sorted(targets - _ALLOWED_CUSTOM_CALLS):
        raise create_unsafe_content_error(f"an XLA call of {format_list(disallowed)}")
