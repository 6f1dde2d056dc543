"""The sentences of a report: the verdict, the weaknesses and the next command."""
