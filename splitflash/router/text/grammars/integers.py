"""This module writes the terminal for a range of integers, exactly, however large they are."""

from splitflash.router.text.grammars.lark import one_of

_POSITIVE = "/[1-9][0-9]*/"


def integer_range(low: int | None, high: int | None) -> str | None:
    """Return a terminal for the integers from `low` to `high`, or None if there are none."""
    if low is not None and high is not None and low > high:
        return None
    alternatives = []
    if low is None or low < 0:
        smallest = 1 if high is None else max(1, -high)
        alternatives.append(f'"-" {_positive_range(smallest, None if low is None else -low)}')
    if (low is None or low <= 0) and (high is None or high >= 0):
        alternatives.append('"0"')
    if high is None or high > 0:
        alternatives.append(_positive_range(1 if low is None else max(1, low), high))
    return one_of(alternatives)


def _positive_range(low: int, high: int | None) -> str:
    conditions = [_POSITIVE]
    if high is not None:
        conditions.append(_digits_up_to(high))
    if low > 1:
        conditions.append(f"~{_digits_up_to(low - 1)}")
    return f"({' & '.join(conditions)})"


def _digits_up_to(limit: int) -> str:
    """Match the limit, any fewer digits, and as many digits that first differ by a lower one."""
    digits = str(limit)
    alternatives = [digits, f"[0-9]{{0,{len(digits) - 1}}}"]
    for position, digit in enumerate(digits):
        if digit != "0":
            num_free_digits = len(digits) - position - 1
            alternatives.append(
                f"{digits[:position]}[0-{int(digit) - 1}][0-9]{{{num_free_digits}}}"
            )
    return f"/{'|'.join(alternatives)}/"
