"""Matching of the class names in an option's value to the classes of a model or a dataset."""

from collections.abc import Iterable, Sequence

from tfrobust.core.class_values import ClassValues
from tfrobust.core.errors import InputError, create_unknown_name_error
from tfrobust.data.class_names import normalize_class_name


def find_class_indices(names: Iterable[str], class_names: Sequence[str], class_count: int, flag: str) -> list[int]:
    """Returns the class index of each of `names`.

    A name matches exactly, or else after `normalize_class_name`. An integer is a class index, unless some class has an
    integer other than its index as its name.

    Args:
        names: Class names as the user wrote them.
        class_names: The name of each class in index order. It may be empty.
        class_count: The number of classes.
        flag: The option that `names` come from, such as "--costs", for error messages.

    Raises:
        InputError: A name matches no class or several, or two names match the same class.

    Examples:
        >>> find_class_indices(["Dog", "0"], ["cat", "dog"], 2, "--costs")
        [1, 0]
    """
    class_names = (*class_names, *map(str, range(len(class_names), class_count)))
    exact_matches: dict[str, list[int]] = {}
    normalized_matches: dict[str, list[int]] = {}
    for index, name in enumerate(class_names):
        exact_matches.setdefault(name, []).append(index)
        normalized_matches.setdefault(normalize_class_name(name), []).append(index)
    if all(int(name) == index for index, name in enumerate(class_names) if name.isdecimal()):
        exact_matches |= {str(index): [index] for index in range(class_count)}
    names_by_index: dict[int, str] = {}
    for name in names:
        matches = exact_matches.get(name) or normalized_matches.get(normalize_class_name(name))
        if not matches:
            raise InputError(f"{flag}: {create_unknown_name_error('class', name, class_names).message}")
        if len(matches) > 1:
            raise InputError(f"{flag}: {name!r} matches the classes at the indices {matches}. Pass one of the indices.")
        if matches[0] in names_by_index:
            raise InputError(f"{flag} names the class {class_names[matches[0]]!r} twice. Expected each class once.")
        names_by_index[matches[0]] = name
    return list(names_by_index)


def resolve_class_values(
    values: ClassValues, class_names: Sequence[str], class_count: int, flag: str
) -> dict[int, float]:
    """Returns `values` by class index. The other arguments and the errors are those of `find_class_indices`.

    >>> resolve_class_values(ClassValues((("dog", 5.0),)), ["cat", "dog"], 2, "--class_weight")
    {1: 5.0}
    """
    indices = find_class_indices((name for name, _ in values.items), class_names, class_count, flag)
    return {index: value for index, (_, value) in zip(indices, values.items, strict=True)}
