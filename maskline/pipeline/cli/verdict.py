"""Why a model did not pass, and what to do about it."""

from maskline.pipeline.cli.display import say

_SHOWN = 5


def print_reasons(reasons: list[str], advice: list[str], where_the_rest_is: str) -> None:
    for reason in reasons[:_SHOWN]:
        say(f"  {reason}")
    if rest := reasons[_SHOWN:]:
        say(f"  And {len(rest)} more: {where_the_rest_is}.")
    if advice:
        say("\nWhat you can do:")
    for step in advice[:_SHOWN]:
        say(f"  {step}")
