"""The choice among measured latencies. The clock here is a table, so no result depends on this machine."""

import math
import re
from dataclasses import replace

import pytest

from maskline import InputError, load_config
from maskline.modules.planning.latency import choose_speed, describe_speed, with_speed
from maskline.modules.planning.plan import LiveNetwork, Machine, Situation
from maskline.modules.planning.planner import make_plan
from maskline.modules.preprocessing.geometry import Geometry
from tests.jobs import job_in
from tests.samples import described

PHOTOS = Situation(
    described(pixels=(6, 3, 1), thin=8), 300, Machine(flops=3e11, precision="float32", reason="measured")
)
SHAPE = {"encoder": "resnet18", "encoder_stages": 4, "output_stride": 2, "width": 16, "pixel_path": True}
RESNET = LiveNetwork(network=SHAPE, geometry=Geometry(height=160, width=224), views=0)
NANOSECONDS = {
    "dinov2-hybrid": 1800,
    "resnet50": 1500,
    "resnet34": 1200,
    "resnet18": 700,
    "mobilenetv4-small": 250,
    "none": 100,
}  # for a pixel


def clock(plan):
    return 2 + NANOSECONDS[plan.model.encoder] * math.prod(plan.model.input_size) / 1e6


def chosen(*settings, live=None, live_milliseconds=27):
    config, situation = load_config(overrides=["train.time_budget=5m", *settings]), replace(PHOTOS, live=live)
    speed = choose_speed(config, situation, clock, live and (lambda: live_milliseconds))
    plan = make_plan(config, replace(situation, speed=speed)).config
    assert not speed or speed.milliseconds == clock(plan)
    return plan, " ".join(describe_speed(speed, config, (300, 400)) if speed else ())


def test_a_tighter_limit_gives_smaller_images_and_then_a_quicker_encoder():
    limits = (500, 100, 70, 30, 10, 4)
    plans = [chosen(f"model.max_latency={limit}ms")[0] for limit in limits]
    assert all(clock(plan) <= limit for plan, limit in zip(plans, limits, strict=True))
    assert [plan.model.encoder[:4] for plan in plans] == ["dino", "dino", "dino", "resn", "mobi", "mobi"]
    assert clock(plans[0]) > clock(chosen()[0]) > clock(plans[1]) > clock(plans[2])


@pytest.mark.parametrize(("limit", "taught"), [(30, 2000), (50, 2000), (2000, 0)])
def test_the_network_that_was_timed_is_the_one_that_learns_from_a_teacher(limit, taught):
    config = load_config(overrides=["train.time_budget=10m", f"model.max_latency={limit}ms"])
    situation = with_speed(config, replace(PHOTOS, taught=2000), clock, None)
    assert situation.taught == taught
    assert situation.speed.milliseconds == clock(make_plan(config, situation).config) <= limit


@pytest.mark.parametrize("settings", [[], ["model.encoder=dinov2-hybrid", "model.input_size=256"]])
def test_a_limit_that_nothing_meets_is_an_error_whose_advice_works(settings):
    with pytest.raises(InputError, match=r"is 1ms, but the quickest model .* takes [\d.]+ ms") as error:
        chosen("model.max_latency=1ms", *settings)
    assert ("leave out model.encoder, model.input_size" in str(error.value)) == bool(settings)
    chosen(re.search(r"--set (\S+)", str(error.value))[1], *settings)


def test_a_live_model_limits_the_next_one_and_the_better_one_is_offered():
    plan, said = chosen(live=RESNET)
    assert clock(plan) <= 1.5 * 27 and "the live model takes 27 ms" in said
    assert "A better but slower model is on offer" in said
    offered, _ = chosen(re.search(r"--set (\S+)", said)[1], live=RESNET)
    assert offered.model.encoder == "dinov2-hybrid" and clock(offered) > 3 * 27


def test_naming_another_encoder_allows_its_latency_and_naming_a_size_does_not():
    plan, said = chosen("model.encoder=dinov2-hybrid", live=RESNET)
    assert plan.model.input_size == chosen()[0].model.input_size and "offer" not in said
    assert chosen("model.input_size=160x224", live=RESNET)[0].model.encoder == "resnet18"
    assert chosen("model.input_size=1024", live=RESNET)[0].model.encoder == "resnet18"


def test_a_difference_too_fine_to_time_changes_no_plan():
    config, situation = load_config(overrides="train.time_budget=5m"), replace(PHOTOS, live=RESNET)
    assert choose_speed(config, situation, lambda plan: 1.9, lambda: 0.5).best is None


def test_a_slow_moment_does_not_shrink_the_live_network_itself():
    plan, _ = chosen(live=RESNET, live_milliseconds=3)
    assert (plan.model.encoder, plan.model.input_size) == ("resnet18", (160, 224))


@pytest.mark.parametrize("budget", ["5m", "48h"])
def test_the_limit_holds_for_any_budget_and_any_live_encoder(budget):
    scratch = LiveNetwork(network={"encoder": "none"}, geometry=Geometry(height=64, width=64), views=0)
    for live, milliseconds in ((RESNET, 27), (scratch, 4)):
        plan, _ = chosen(f"train.time_budget={budget}", live=live, live_milliseconds=milliseconds)
        assert clock(plan) <= 1.5 * milliseconds


def test_a_run_of_fixed_length_measures_nothing_unless_it_has_a_limit():
    assert choose_speed(load_config(overrides="train.steps=9"), replace(PHOTOS, machine=None), None, None) is None


@pytest.mark.parametrize(("typed", "stored"), [("50ms", "50ms"), (" 0.25 S", "250ms"), ("1.5 milliseconds", "1.5ms")])
def test_a_latency_is_stored_in_one_form(typed, stored):
    assert load_config(overrides={"model.max_latency": typed}).model.max_latency == stored


@pytest.mark.parametrize("typed", [50, "50", "0ms", "-5ms", "5m", "fast"])
def test_a_latency_needs_its_unit(typed):
    with pytest.raises(InputError, match="should be a time with its unit, such as 50ms"):
        load_config(overrides={"model.max_latency": typed})


@pytest.mark.integration
def test_the_trainer_measures_the_real_network(tmp_path):
    (remark,) = job_in(tmp_path, "model.max_latency=60s").remarks
    assert re.fullmatch(r"Latency: about [\d.]+ ms for a 24x16 image on this machine, within your .* 60000ms\.", remark)
    with pytest.raises(InputError, match="the quickest model"):
        job_in(tmp_path, "model.max_latency=0.001ms")
