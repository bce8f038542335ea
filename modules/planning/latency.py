"""Finds the best plan that is quick enough: by model.max_latency, or else by the live model."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from maskline.modules.config.schema import Config
from maskline.modules.errors import InputError
from maskline.modules.planning.encoders import ranked_options
from maskline.modules.planning.plan import Option, Situation, Speed
from maskline.modules.planning.planner import make_plan, with_budget
from maskline.modules.planning.resolution import geometry_of
from maskline.modules.planning.teachers import wants_teacher
from maskline.modules.wording import format_milliseconds

MOST_SLOWDOWN = 1.5  # against the live model
_TOO_FINE_TO_TIME = 2.0  # milliseconds; or noise would choose among tiny networks
_MARGIN = 0.95  # of a limit, since no two measurements are the same
_OFFER_MARGIN = 1.2


def with_speed(
    config: Config, situation: Situation, measure: Callable[[Config], float], measure_live: Callable[[], float] | None
) -> Situation:
    """Adds the chosen option. The `taught` images stay only if a teacher is worth its time."""
    alone = replace(situation, taught=0)
    alone = replace(alone, speed=choose_speed(config, alone, measure, measure_live))
    if not (situation.taught and wants_teacher(config, alone)):
        return alone
    # With more images and less time, each option stands for another network and size.
    return replace(situation, speed=choose_speed(config, situation, measure, measure_live))


def choose_speed(
    config: Config, situation: Situation, measure: Callable[[Config], float], measure_live: Callable[[], float] | None
) -> Speed | None:
    """Picks the best option that is quick enough. Both callbacks give milliseconds. None if nothing had to be
    measured."""
    stated = config.model.max_milliseconds
    # To ask for another network than the live one is to allow its latency.
    live = situation.live if situation.live and situation.live.agrees_with(config.model) and not stated else None
    plans = dict(_distinct_plans(config, situation, live.encoder if live else None))

    def is_live(plan: Config) -> bool:
        if not live or (plan.model.prototypes and plan.model.anomaly_size != live.anomaly_size):
            return False
        return live.agrees_with(plan.model) and live.geometry == geometry_of(plan.model)

    held_to_live = live and len(plans) > 1 and not is_live(next(iter(plans.values())))
    if not (stated or held_to_live):
        return None
    live_milliseconds = measure_live() if measure_live and held_to_live else None
    base = live_milliseconds or math.inf
    limit = stated or max(MOST_SLOWDOWN * base, base + _TOO_FINE_TO_TIME)

    measured: dict[Option, float] = {}
    for option, plan in plans.items():
        measured[option] = measure(plan)
        if measured[option] <= _MARGIN * limit or is_live(plan):
            break
    else:
        option = min(measured, key=measured.__getitem__)
        if stated and measured[option] > stated:
            raise InputError(_out_of_reach(config, measured[option]))
    best = next(iter(plans))
    return Speed(
        option=option,
        milliseconds=measured[option],
        live_milliseconds=live_milliseconds,
        best=None if best == option else (best, measured[best]),
    )


def describe_speed(speed: Speed, config: Config, size: tuple[int, int]) -> list[str]:
    """Sentences for the plan."""
    image = f"a {size[1]}x{size[0]} image"
    latency = f"Latency: about {format_milliseconds(speed.milliseconds)} for {image} on this machine"
    if config.model.max_latency:
        latency += f", within your model.max_latency of {config.model.max_latency}"
    if speed.live_milliseconds:
        latency += f"; the live model takes {format_milliseconds(speed.live_milliseconds)}"
    if not speed.best:
        return [f"{latency}."]
    best, milliseconds = speed.best
    kind = "larger images" if best.encoder == speed.option.encoder else best.encoder
    kind = "prototypes of the good parts" if best.prototypes and not speed.option.prototypes else kind
    offer = (
        f"A better but slower model is on offer: with {kind} it takes about {format_milliseconds(milliseconds)}. "
        f"To get it, use --set model.max_latency={math.ceil(_OFFER_MARGIN * milliseconds)}ms"
    )
    rule = f" Unless a setting allows it, no plan is over {MOST_SLOWDOWN} times as slow as the live model."
    return [f"{latency}.{rule if speed.live_milliseconds else ''}", offer]


def _distinct_plans(config: Config, situation: Situation, last: str | None) -> Iterator[tuple[Option, Config]]:
    """Lists the plans that differ, best first. What the user stated may leave only one."""
    seen = []
    for option in ranked_options(with_budget(config, situation).config, situation, last):
        plan = make_plan(config, replace(situation, speed=Speed(option=option, milliseconds=0))).config
        if plan.model not in seen:
            seen.append(plan.model)
            yield option, plan


def _out_of_reach(config: Config, quickest: float) -> str:
    fixed = [key for key in ("encoder", "input_size", "scale", "depth", "width") if getattr(config.model, key)]
    other_way = f" Or leave out model.{', model.'.join(fixed)}, so that the plan can choose." if fixed else ""
    return (
        f"model.max_latency is {config.model.max_latency}, but the quickest model that can be planned for these images "
        f"takes {format_milliseconds(quickest)} on this machine.\n"
        f"Use --set model.max_latency={math.ceil(_OFFER_MARGIN * quickest)}ms or more.{other_way}"
    )
