import re
import tomllib
from pathlib import Path

import pytest

from stressd.api import Case, Machine, Workload
from stressd.common.errors import UsageError
from stressd.model.fault import Fault
from stressd.model.health.limits import HealthSettings
from stressd.model.settings import core_options
from stressd.settings.catalog import Catalog
from stressd.settings.sources import load_settings, profiles, workload_options
from support.rig import BUILT_IN, CATALOG

OWN = Workload(name="own", help="", cases=[Case("only", "", iter)])
MISSPELT = Workload(name="own", help="", cases=OWN.cases, speeds={"vram_gbs": iter})
RIVAL = Workload(name="own", help="", cases=OWN.cases, speeds={"vram_gbps": iter})


@pytest.fixture
def file(tmp_path):
    def write(text):
        path = tmp_path / "s.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


def test_flags_beat_the_file_which_beats_the_defaults(file):
    path = file(
        'seed = 1\nduration = "1h"\ngpus = [0, "GPU-a"]\n[memset]\nthreads = 3\nelements = 8'
    )
    settings = load_settings(CATALOG, [path], ["memset.threads=5", "sim.gpus = 4"], {"seed": "2"})
    assert (settings.seed, settings.duration, settings.gpus) == (2, 3600, ("0", "GPU-a"))
    assert (settings.sim.gpus, settings.backend) == (4, "cuda")
    assert settings.selections["memset"].options.items() >= {"threads": 5, "elements": 8}.items()
    assert sorted(settings.selections) == BUILT_IN


@pytest.mark.parametrize("start", ["", "[health]\n", "[expect]\ngpus = 1\n[transfers]\n"])
def test_a_line_that_accepts_a_finding_works_at_the_end_of_any_file(file, start):
    lines = 'health.ignore = ["unwatched"]\nexpect.ecc = false\nvram.amount = "1MiB"\n'
    settings = load_settings(CATALOG, [file(start + lines)])
    assert (settings.health.ignore, settings.expect["ecc"]) == (("unwatched",), False)
    assert settings.selections["vram"].options["amount"] == str(1 << 20)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('health.ignore = ["unwatched"]\n[health]\n', "move the line that starts with `health.`"),
        ("[health]\nignore = []\n[sim]\nhealth.ignore = []", "health.ignore is given twice"),
        ("[sim]\n\nhealth.ignor = []", "line 3: .* the nearest is 'health.ignore'"),
    ],
)
def test_such_a_line_in_the_wrong_place_is_explained(file, text, words):
    with pytest.raises(UsageError, match=words):
        load_settings(CATALOG, [file(text)])


@pytest.mark.parametrize(
    ("workload", "words"), [("MISSPELT", "the nearest is 'vram_gbps'"), ("RIVAL", "both measure")]
)
def test_a_plug_ins_speed_is_known_and_displaces_no_other(workload, words):
    with pytest.raises(UsageError, match=words):
        load_settings(
            Catalog(CATALOG.targets | {"own": f"{__name__}:{workload}"}), [], ["with=own"]
        )


@pytest.mark.parametrize("text", ["dense, odd", '["dense", "odd"]', "'dense,odd,dense'"])
def test_lists_on_the_command_line(text):
    settings = load_settings(CATALOG, [], [f"memset.cases={text}"])
    assert settings.selections["memset"].cases == ("dense", "odd")


@pytest.mark.parametrize(("cores", "threads"), [(1, 2), (16, 4), (1024, 127)])
def test_memset_threads_follow_the_cores(cores, threads):
    """But not in the burn-in, where many of them starve gemm."""
    for profile, expected in (("driver", threads), ("burn-in", 4), ("quick", 4)):
        selection = load(f"profile={profile}").selections["memset"]
        assert selection.options_on(Machine(cores, simulated=False))["threads"] == expected


def test_files_are_layered_and_never_overwritten(file, tmp_path):
    first, second = file("expect_gpus = 8\nseed = 1"), tmp_path / "second.toml"
    second.write_text("seed = 2")
    settings = load_settings(CATALOG, [first, second])
    assert (settings.expect_gpus, settings.seed) == (8, 2)
    with pytest.raises(UsageError, match="would overwrite"):
        load_settings(CATALOG, [first], [f"report={first}"])


@pytest.mark.parametrize(("text", "gpus"), [("all", ()), ("1-3,7", ("1", "2", "3", "7"))])
def test_gpu_ranges(text, gpus):
    assert load_settings(CATALOG, flags={"gpus": text}).gpus == gpus


def test_faults():
    texts = ["hang", "corrupt: gpu=1, workload=memset, case=odd, after=1m, count=3"]
    assert load_settings(CATALOG, flags={"inject": texts}).inject == (
        Fault("hang"),
        Fault("corrupt", "1", "memset", "odd", 60, 3),
    )


MISTAKES = {
    "duraton=1h": "unknown setting 'duraton'; the nearest is 'duration'",
    "memset.thread=4": "'memset.thread'; the nearest is 'memset.threads'",
    "memst.threads=4": "'memst.threads'; the nearest is 'memset.threads'",
    "sim_gpus=2": "the nearest is 'sim.gpus'",
    "workloads=memset,atomic": "unknown workload 'atomic'; the nearest is 'atomics'",
    "memset.cases=dens": "unknown memset case 'dens'; the nearest is 'dense'",
    "backend=simm": "the nearest is 'sim'",
    "profile=drivr": "the nearest is 'driver'",
    "inject=corupt": "the nearest is 'corrupt'",
    "inject=hang:aftr=1s": "the nearest is 'after'",
    "inject=hang:workload=memst": "the nearest is 'memset'",
    "inject=hang:count=0": "count must be",
    "inject=hang:after=2h": "after the end of the run",
    "memset.threads=128": "memset.threads cannot be '128': the most allowed is 127",
    "memset.threads=0": "the least allowed is 1",
    "memset.threads=2.5": "expected a whole number",
    "fail_fast=perhaps": "expected true or false",
    "seed=-1": "the least allowed is 0",
    "workloads=,": "expected from 1",
    "listen=19400": "expected HOST:PORT",
    "listen=host:99999": "expected HOST:PORT",
    "report=": "expected a path",
    "report=-": "expected a path",
    "memset.duration=1h": "'duration' belongs above the first [table]",
    "state_max_bytes=lots": "expected a size",
    "state_max_bytes=1 KB": "the least allowed is 1048576",
    "label=two words": "up to 64 letters",
    "gpus=0-999": "from 1 to 256",
    "without=gem": "the nearest is 'gemm'",
    "vram.amount=101%": "from 1% to 100%",
    "vram.amount=12": "expected a share such as 90%",
    "vram.duty=0": "the least allowed is 0.001",
    "health.warn=termal_slowdown": "the nearest is 'thermal_slowdown'",
    "pulse.period_seconds=1m": "the most allowed is 10",
    "thermal.target_watts=400": "`--profile thermal --set target_watts=400`",
    "target_watts=0": "the least allowed is 1",
    "inject=xid:workload=gemm": "belongs to a GPU",
    "with=gem": "unknown workload 'gem'; the nearest is 'gemm'",
    "with=all,gemm": "unknown workload 'all'",
    "expect.gpu=8": "the nearest is 'expect.gpus'",
    "expect.gpus=0": "expect.gpus cannot be '0': the least allowed is 1",
    "expect.gpus=all": "expected a whole number",
    "expect.model=": "expected text",
    "expect.model=[]": "expected text",
    "expect.memory=lots": "expected a size",
    "expect.memory=80": "the least allowed is 1048576",
    "expect.driver=[580.10]": "put it in quotes",
    "expect.ecc=perhaps": "expected true or false",
    "expect.power_limit_watts=700W": "expected a number",
    "expect.pcie_width=x16": "expected a whole number",
    "expect.gemm_tflops=nan": "expected a finite number",
    "expect.vram_gbps=3e12": "the most allowed is 1000000",
    "expect.duration=1h": "'duration' belongs above the first [table]",
    "health.speed_interval_seconds=0.5": "the least allowed is 1",
    "health.speed_interval=1m": "the nearest is 'health.speed_interval_seconds'",
    "health.slow_share=90": "the most allowed is 0.99",
    "health.pcie_replays=-1": "the least allowed is 0",
    "health.ignore=no_overlaps": "the nearest is 'no_overlap'",
    "sim.gemm_tflops=100,fast": "or one for each GPU",
    "sim.vram_gbps=0": "from 0.001",
    "sim.nvml=sytem": "the nearest is 'system'",
    "nothing": "--set takes key=value",
}


@pytest.mark.parametrize("assignment", MISTAKES)
def test_a_mistake_is_named(assignment):
    with pytest.raises(UsageError) as caught:
        load_settings(CATALOG, [], ["duration=1h", assignment])
    assert MISTAKES[assignment] in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed = \n", "line 1"),
        ("[memst]\n", "unknown table 'memst'; the nearest is 'memset'"),
        ("[memset]\nthreads = true", "expected a whole number"),
        ("[memset.threads]\nx = 1", "expected a whole number"),
        ("seed = 1\n# caf\xe9".encode("cp1252"), "line 2: is not UTF-8"),
        ("#" * (1 << 21), "at most 128 KiB"),
        ("seed = 1\nduration = \u201c1h\u201d", r"line 2.*u201c.*plain"),
        ("seed\xa0= 1", r"line 1.*xa0"),
        ("\nfail_fast = True", "line 2.*lower case"),
        ("\nduration = 1h\n", "line 2.*in quotes"),
        ("seed = 1\nseed = 2\n", "line 2.*only once"),
        ("seed = 1\nSeed = 2", "line 2: seed is given twice"),
        ("[device_flags]\nthreads = 2\n[memset]\n# threads = 1\nthreads = 0", "line 5: memset.thr"),
        ('\nworkloads = ["memst"]', "line 2: unknown workload"),
        ('\n[memset]\ncases = "dens"', "line 3: unknown memset case"),
        ('\nprofile = "drivr"', "line 2: unknown profile"),
        ("[expect]\ngpus = 8\ndriver = 580.10", "line 3: expect.driver.*in quotes"),
        ("[expect]\ngpus = true", "line 2: expect.gpus.*whole number"),
        ("[expect.model]\nname = 1", "expect.model.*expected text"),
        ("[expected]\ngpus = 8", "unknown table 'expected'; the nearest is 'expect'"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("seed = " + "9" * 5000, "far too long"),
        ("\nseed = 0x" + "f" * 9000, r"far too long \(at line 2"),
        ("a." * 40_000 + "a = 1", "far too long"),
        ("[" + "'a' . " * 20_000 + "a]", "far too long"),
        ('x = { a = """"x""", ' + "a." * 40_000 + 'a = 1, b = "" }', "far too long"),
        ('a = "' + '\\"' * 60_000, "not valid TOML"),
    ],
    ids=range(27),
)
def test_a_bad_file_is_named_with_the_cause(file, content, message):
    with pytest.raises(UsageError, match=rf"s\.toml: .*{message}"):
        load_settings(CATALOG, [file(content)])


PLAIN = """\
workloads = ["memset", "atomics"]
profile = "driver"
fail_fast = true
seed = 12
gpus = [0, 1, 2]
inject = ["hang:workload=memset"]
[memset]
threads = 3
cases = ["dense"]
"""
SAVED = {
    **{name: PLAIN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
    "crlf": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "cr": PLAIN.replace("\n", "\r"),
    "capitals": PLAIN.upper().replace("TRUE", '"TRUE"'),
    "spaces": PLAIN.replace("\n", " \n\t").replace('"dense"', '" dense "').replace("=", " = "),
    "quoted": PLAIN.replace("12", '" 12 "').replace("= 3", "= '3'").replace("[0, 1, 2]", '"0 - 2"'),
    "hyphens": PLAIN.replace("fail_fast", "fail-fast"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_means_the_same_however_it_was_saved(file, form):
    expected = load_settings(CATALOG, [file(PLAIN)])
    assert (expected.seed, expected.selections["memset"].options) == (12, {"threads": 3})
    assert load_settings(CATALOG, [file(SAVED[form])]) == expected


def test_every_number_has_limits():
    options = dict(core_options())
    for name in BUILT_IN:
        options |= workload_options(name, CATALOG)
    numbers = {key: o for key, o in options.items() if o.type in (int, float, int | None)}
    assert len(numbers) > 15
    assert [key for key, o in numbers.items() if o.low is None or o.high is None] == []


@pytest.mark.parametrize(
    ("text", "size"),
    [("2097152", 2 << 20), ("500 MB", 500e6), ("1.5GiB", 3 << 29), ("2g", 2 << 30)],
)
def test_sizes(text, size):
    assert load_settings(CATALOG, [], [f"state_max_bytes={text}"]).state_max_bytes == size


def test_a_broken_plug_in_spoils_only_its_own_runs():
    catalog = Catalog(CATALOG.targets | {"broken": "no_such_module:workload"})
    assert "memset" in load_settings(catalog).selections
    with pytest.raises(UsageError, match="'broken' cannot be imported"):
        load_settings(catalog, [], ["workloads=broken"])


def load(*assignments):
    return load_settings(CATALOG, [], assignments)


def tuning(settings):
    return {name: (it.cases, it.duty, it.options) for name, it in settings.selections.items()}


@pytest.mark.parametrize(
    "assignments",
    [
        ["workloads=all"],
        ["with=all"],
        ["with=gemm"],
        [f"workloads={','.join(BUILT_IN)}"],
        ["workloads=gemm", "with=all"],
        ["memset.elements=1024", "vram.threads=1", "seed=1", "duration=1m"],
    ],
)
def test_every_way_to_ask_for_the_burn_in_gets_its_tuning_and_its_name(assignments):
    settings, machine = load(*assignments), Machine(8, simulated=False)
    assert settings.profile == "burn-in"
    for name, usual in load().selections.items():
        own = settings.selections[name]
        assert (own.duty, own.options_on(machine)) == (usual.duty, usual.options_on(machine))


@pytest.mark.parametrize(
    "assignments",
    [
        ["workloads=gemm,vram"],
        ["without=gemm"],
        ["workloads=all", "without=vram"],
        ["vram.duty=0.01"],
        ["vram.amount=10%"],
        ["gemm.cases=bf16"],
        ["pulse.period_seconds=1"],
        ["pulse.sweep=false"],
        ["profile=thermal", "pulse.sweep=true"],
        ["profile=thermal", "target_watts=400"],
        ["profile=thermal", "workloads=vram"],
        ["service=true", "workloads=memset"],
    ],
)
def test_a_profile_whose_load_is_not_run_is_not_named(assignments):
    assert load(*assignments).profile is None


def test_the_sweep_comes_with_the_burn_ins_tuning_and_gives_way_to_other_switching():
    on = ["seed=1", "profile=quick", "without=vram", "workloads=all"]
    off = ["workloads=gemm", "profile=thermal", "pulse.period_seconds=1", "target_watts=400"]
    assert [each for each in on + off if load(each).pulse.sweep] == on
    assert load("workloads=gemm", "pulse.sweep=true").pulse.sweep
    with pytest.raises(UsageError, match="needs a hardware workload"):
        load("profile=driver", "pulse.sweep=true")


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ("profile=driver", "needs a hardware workload"),
        ("pulse.period_seconds=1", "give one"),
        ("duration=10s", "at least 15 s"),
    ],
)
def test_a_target_that_cannot_work_is_refused(other, words):
    with pytest.raises(UsageError, match=words):
        load("target_watts=400", other)


@pytest.mark.parametrize("profile", sorted(profiles()))
def test_with_adds_a_workload_of_ones_own_and_keeps_the_profile(profile):
    catalog = Catalog(CATALOG.targets | {"own": f"{__name__}:OWN"})
    plain, more = (
        load_settings(catalog, [], [f"profile={profile}", *added])
        for added in ([], ["with=own", "own.duty=0.5"])
    )
    assert "own" not in plain.selections
    assert tuning(more) == tuning(plain) | {"own": (("only",), 0.5, {})}
    assert plain.profile == more.profile == profile


@pytest.mark.parametrize("text", ["0x" + "f" * 9000, "9" * 9000, "[0x" + "f" * 9000 + "]"])
@pytest.mark.parametrize("key", ["seed", "duration", "expect.driver", "memset.threads"])
def test_a_huge_number_in_a_flag_is_refused_in_a_short_line(key, text):
    with pytest.raises(UsageError, match=r"^.{20,300}$"):
        load(f"{key}={text}")


def test_dots_and_long_words_in_text_and_comments_are_only_text(file):
    path = "/" + "a." * 20 + "b" * 200
    speeds = ", ".join(["1.5"] * 128)
    text = f"# {'.' * 80}\nstate_dir = '{path}'\nsim.gemm_tflops = [{speeds}]"
    assert str(load_settings(CATALOG, [file(text)]).state_dir) == path


def test_with_joins_a_mix_of_ones_own_and_yields_to_without():
    settings = load("workloads=memset", "with=vram,gemm", "without=gemm")
    assert {name: it.duty for name, it in settings.selections.items()} == {"memset": 1, "vram": 1}


@pytest.mark.parametrize(
    ("assignments", "hardware", "speeds"),
    [
        (["profile=driver"], False, ()),
        (["profile=driver", "with=vram"], True, ("vram_gbps",)),
        (["workloads=sm_check"], True, ()),
        (["profile=thermal"], True, ("gemm_tflops",)),
        ([], True, ("gemm_tflops", "vram_gbps", "to_device_gbps", "to_host_gbps")),
    ],
)
def test_the_workloads_decide_what_the_card_is_held_to(assignments, hardware, speeds):
    policy = load(*assignments).policy
    assert (policy.hardware, policy.speeds) == (hardware, speeds)


def test_expectations(file):
    text = """
        expect_gpus = 4
        [expect]
        gpus = 8
        model = ["H100", "H200"]
        memory = "80 GB"
        driver = 580
        ecc = "off"
        nvlinks = 0
        gemm-tflops = 600
    """
    settings = load_settings(CATALOG, [file(text)], ["expect.vbios=96.00", "expect.gpus=2"])
    assert settings.expect == {
        "gpus": 2,
        "model": ("H100", "H200"),
        "memory": 80e9,
        "driver": ("580",),
        "vbios": ("96.00",),
        "ecc": False,
        "nvlinks": 0,
        "gemm_tflops": 600,
    }
    assert (settings.expect_gpus, load().expect) == (4, {})


FIRST_RELEASE = Path(__file__).parents[1] / "samples" / "stressd-0.1.0.toml"


def test_the_first_releases_file_keeps_its_limits_and_still_runs_each_profile():
    settings = load_settings(CATALOG, [FIRST_RELEASE])
    assert settings.health == HealthSettings(pcie_replays=160, slow_share=0.7)
    for name in profiles():
        assert load_settings(CATALOG, [FIRST_RELEASE], [f"profile={name}"]).profile == name


def test_each_example_in_the_first_releases_file_means_what_it_did(file):
    text = re.sub(r"(?m)^#(\w+ = )", r"\1", FIRST_RELEASE.read_text())
    document, settings = tomllib.loads(text), load_settings(CATALOG, [file(text)])
    moved = "slow_card", "xid_63", "thermal_slowdown", "narrow_link"
    assert list(map(settings.policy.override, moved)) == ["fail", "fail", "warn", "ignore"]
    assert (settings.duration, settings.expect_gpus, settings.window_seconds) == (3600, 8, 30)
    assert (settings.health.latency_ceiling_seconds, settings.expect) == (0.05, {})
    assert list(settings.selections) == document["workloads"]
    for name, (cases, duty, options) in tuning(settings).items():
        assert {"cases": list(cases), "duty": duty, **options} == document[name]


def test_the_first_releases_rules_can_still_be_named():
    names = """
        xid_hardware xid_application xid_other xid_notice gpu_lost ecc_uncorrected ecc_earlier
        ecc_corrected remap_pending remap_failed over_temperature thermal_slowdown hardware_slowdown
        power_brake low_power_limit slow_card pcie_replays narrow_link nvlink_down latency_ceiling
        device_memory_leak host_memory_leak descriptor_leak latency_drift throughput_drift
    """
    overrides = load(f"health.warn={','.join(names.split())}").health.warn
    assert overrides == tuple(names.split())


def test_a_profiles_sizes_are_for_a_real_card_and_the_users_are_for_any():
    selection = load_settings(CATALOG, assignments=["transfers.copies=16"]).selections["transfers"]
    real, simulated = (selection.options_on(Machine(16, simulated)) for simulated in (False, True))
    assert (real["size"], simulated["size"]) == (4 << 20, 4096)
    assert (real["copies"], simulated["copies"]) == (16, 16)
