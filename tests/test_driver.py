"""`miconv conv` and `miconv replay`."""

import io
import json
import shlex

import pytest
import torch

from torch_miconv.cli import driver, main, pasted_log
from torch_miconv.cli.driver_flags import parse
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.architectures import gpu_named
from torch_miconv.problem.device import Device
from torch_miconv.problem.edge_shapes import EDGES
from torch_miconv.selection import database
from torch_miconv.selection.command_log import command_line

pytestmark = pytest.mark.usefixtures("empty_database")

SMALL = "conv -n 2 -c 8 -H 9 -W 7 -k 4 -y 3 -x 2 -p 1 -q 0 -u 2 -v 1 -l 1 -j 1 -m conv -g 1 -F 1 -t 1"


def command_in(line):
    return next(pasted_log.commands(io.StringIO(line)))[1]


@pytest.fixture
def replay(tmp_path, capsys):
    def run(log, *options):
        path = tmp_path / "my log.txt"
        path.write_bytes(log if isinstance(log, bytes) else log.encode())
        status = main(["replay", str(path), "--json", "--device", "cpu", *options])
        output = capsys.readouterr()
        return status, [json.loads(line) for line in output.out.splitlines()], output.err

    return run


def test_defaults_long_names_and_repeats():
    g = parse(["conv"]).geometry
    assert (g.x_shape, g.w_shape, g.y_shape) == ((100, 3, 32, 32), (32, 3, 3, 3), (100, 32, 30, 30))
    assert parse(shlex.split("conv -n 1 --batchsize 5 --in_h 9 -! 0 -@ 0")) == parse(
        ["conv", "-n", "5", "-H", "9"]
    )
    ignored = "-w 2 -P 1 -r 0 -C /tmp -G 1 -o 0 -S 85 -Z 0 -L 1 -U -1 -R -1 -T -1 -M -1 -g 0"
    ignored += (
        " -N 1 -& 3 -~ 2 -J 1 --init_output_nan 1 --tuning_policy 3 --gpubuffer_check 2 --use_hip_graph 1"
    )
    assert parse(["conv", *ignored.split()]) == parse(["conv"])


@pytest.mark.parametrize(
    ("flags", "x_shape", "y_shape"),
    [
        ("-_ 3 -! 8 -@ 2 -$ 1 -# 2 -^ 3", (1, 3, 8, 32, 32), (1, 32, 4, 30, 30)),
        ("-z same -u 2 -v 2 -H 9 -y 5 -x 5", (1, 3, 9, 32), (1, 32, 5, 15)),
        ("-z valid -p 3 -q 3", (1, 3, 32, 32), (1, 32, 30, 30)),
        ("-z valid -p 2 -q 2 -l 2", (1, 3, 32, 32), (1, 32, 32, 34)),
        ("-z same -j 2", (1, 3, 32, 32), (1, 32, 30, 28)),
        ("-z valid -p 2 -q 2 -l 2 -y 1 -x 1", (1, 3, 32, 32), (1, 32, 32, 32)),
        ("-z same -m trans", (1, 32, 34, 34), (1, 3, 32, 32)),
        ("-m trans -c 6 -k 4 -g 2 -H 5 -W 5 -u 2 -v 2 -Y 1", (1, 4, 12, 11), (1, 6, 5, 5)),
    ],
)
def test_shapes(flags, x_shape, y_shape):
    g = parse(f"conv -n 1 {flags}".split()).geometry
    assert (g.x_shape, g.y_shape) == (x_shape, y_shape)


@pytest.mark.parametrize(
    "form",
    [
        "{}",
        "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver {}",
        "MIOpen(HIP): Command [LogCmdConvolution] {}",
        "miopenConvolutionForward: ./bin/MIOpenDriver {}",
        "miopenConvolutionForward: {}",
        "MIOpenDriver: {}",
        "root@box:/opt/conv-tests# ./bin/MIOpenDriver {}",
        "[me@box conv]$ {}",
        "# {}",
        "C:\\rocm\\bin\\MIOpenDriver.exe {}\r",
        '"./bin/MIOpenDriver {}"',
        "  '{}',",
        "\ufeff{}\r",
        "INFO:torch_miconv.commands:miconv {}",
        "{} 2>&1",
        "{}> out.log",
        "{} >>out.log 2> errors.log",
        "{} &> out.log &",
        "{} < /dev/null",
        "{}|tee out.log",
        "{} | grep 'MIOpenDriver conv -n 5'",
        "{} && echo done;",
        "$ {}\t#slow; was MIOpenDriver conv -n 5\r",
        '"./bin/MIOpenDriver {}", # the slow one',
        "'{}' > out.log",
    ],
)
def test_pasted_forms(replay, form):
    for spaces in (" ", "  ", " \\\n  "):
        status, (line,), _ = replay(form.format(SMALL.replace(" -k", f"{spaces}-k")) + "\n", "--dry-run")
        assert (status, line["command"]) == (0, SMALL)


@pytest.mark.parametrize("flags", ["-# 2 -& 3", "'-#' 2 \"-&\" 3", r"-\# 2 -\& 3", "-'#' 2 -'&' 3"])
def test_flags_that_a_shell_would_take(flags):
    assert command_in(f"conv {flags} # note") == ["conv", "-#", "2", "-&", "3"]


def test_several_commands_on_a_line(replay):
    log = f"{SMALL} > a.log 2>&1; MIOpenDriver {SMALL} -n 3 && {SMALL} -n 4 & {SMALL} -n 5"
    status, lines, _ = replay(log, "--dry-run")
    assert (status, [line["command"][len(SMALL) :] for line in lines]) == (0, ["", " -n 3", " -n 4", " -n 5"])


@pytest.mark.parametrize(
    "fused", ["./bin/MIOpenDriver CBAInfer -F 4", "MIOpen(HIP): Command [LogCmdFusion] CBAInferfp16 -F 4"]
)
def test_fused_convolutions_are_named_as_skipped(replay, fused):
    status, lines, errors = replay(f"{SMALL}\n{fused}\n{fused}\n", "--dry-run")
    assert (status, len(lines), errors.count("CBAInfer")) == (0, 1, 1)
    assert "line 2: skipped" in errors
    assert replay(fused)[0] == 2


@pytest.mark.parametrize("pytorchs", [False, True])
def test_math_type_steers_tf32(monkeypatch, pytorchs):
    def problem(command):
        return parse(command.split()).problem(Direction.FORWARD, torch.device("cuda"))

    monkeypatch.setattr(Device, "of", lambda device: gpu_named("sm_90", 132))
    torch.backends.cudnn.allow_tf32 = pytorchs
    assert [problem(f"conv -M {value}").tf32 for value in (-1, 0, 1)] == [pytorchs, True, False]
    assert not problem("convfp16 -M 0").tf32
    assert not problem(command_line(problem("conv -M 1")).removeprefix("miconv")).tf32
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert not problem("conv -M 0").tf32


def test_math_type_steers_stock_for_one_command(replay, monkeypatch):
    seen = []
    monkeypatch.setattr(
        driver, "_measure", lambda *_: seen.append(torch.backends.cudnn.conv.fp32_precision) or {}
    )
    torch.backends.cudnn.allow_tf32 = True
    replay(f"{SMALL} -M 1\n{SMALL}")
    torch.backends.cudnn.allow_tf32 = False
    replay(f"{SMALL} -M 0")
    assert seen == ["ieee", "tf32", "tf32"]
    assert not torch.backends.cudnn.allow_tf32


def test_log_with_prose_repeats_and_mistakes(replay):
    log = [
        "MIOpen(HIP): Info [FindConvFwdAlgorithm] conv direct -- ok",
        "convolution is slow - see below",
        "./bin/MIOpenDriver bnorm -n 8 -c 64",
        SMALL,
        "conv -n two",
        f"MIOpenDriver {SMALL} -w 1",
        "conv " + "-n 1 " * pasted_log.LONGEST_LINE,
        "conv -n 1000000 -c 4096 -H 4096 -W 4096",
        "conv -_ 3 -n 1 -! 4 -H 4 -W 4 -# 2 -$ 1",
    ]
    status, lines, errors = replay("\r\n".join(log).encode() + b"\n\xff\xfe\n")
    assert status == 1
    assert [(line["line"], line["ok"]) for line in lines] == [
        (4, True),
        (5, False),
        (7, False),
        (8, False),
        (9, True),
    ]
    for cause in (
        "line 5: -n (--batchsize) needs a whole number",
        "line 7: longer than",
        "line 8: too large",
    ):
        assert cause in errors


def test_standard_input_and_empty_log(monkeypatch, capsys):
    for log, status in ((SMALL, 0), ("nothing here", 2)):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(log.encode())))
        assert main(["replay", "-", "--dry-run"]) == status
    assert "found no convolution" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("convint8 -n 1", "convint8 is not supported"),
        ("convfp8", "convfp8 is not supported"),
        ("CBAInfer -F 4", "CBAInfer is not supported"),
        ("conv -M 2", "from -1 to 1"),
        ("conv -g -1", "at least 0"),
        ("conv -I CHWN", "'CHWN'"),
        ("conv -d input.bin", "data files"),
        ("conv -Z 1", "tensor_vect"),
        ("conv --bogus 1", "unknown flag '--bogus'"),
        ("conv -n", "-n needs a value"),
        ("conv -n -c 3", "-n needs a value"),
        ("conv -n 0", "at least 1"),
        ("conv -F 8", "from 0 to 7"),
        ("conv -g 2", "multiples of -g"),
        ("conv -y 40", "Kernel size"),
        ("conv -S ConvAsm1x1U", "valid are naive"),
        ("conv -H 99999999999 -W 99999999999", "overflow"),
        ("conv --device tpu", "unknown device"),
    ],
)
def test_refusals_name_their_cause(capsys, command, cause):
    assert main(command.split()) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    [
        "conv -b 1",
        "convfp16 -I nhwc -g 2",
        "convbfp16 -m trans -u 2 -Y 1 -b 1 -O NHWC -I NCHW",
        "conv -_ 3 -! 5",
    ],
)
def test_runs_verifies_and_times_each_direction(device, capsys, monkeypatch, command):
    monkeypatch.setattr(driver, "_REFERENCE_BYTES", 1)
    assert main([*command.split(), *f"-n 2 -c 8 -k 16 -H 8 -W 8 -i 2 --json --device {device}".split()]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [result["direction"] for result in results] == list(Direction)
    for result in results:
        assert 0 < result["relative_error"] < 5e-3
        assert min(result["seconds"], result["stock_seconds"], result["flops_per_second"]) > 0


def test_wrong_result_fails(monkeypatch, capsys):
    right = driver._reference
    monkeypatch.setattr(driver, "_reference", lambda *arguments: right(*arguments) * 1.01)
    assert main(SMALL.split()) == 1
    assert "FAILED" in capsys.readouterr().out


def test_solution_search_and_explain(capsys):
    assert main([*SMALL.split(), "-S", "naive", "--explain", "--dry-run"]) == 0
    assert "switched off" in capsys.readouterr().out
    assert main([*SMALL.split(), "-S", "pointwise"]) == 1
    assert not list(database.records())
    assert main([*SMALL.split(), "-s", "1"]) == 0
    assert len(list(database.records())) == 1


def test_logged_lines_replay_as_the_same_work():
    cpu = torch.device("cpu")
    for number, g in enumerate(EDGES):
        direction = list(Direction)[number % 3]
        problem = Problem.dense(direction, g, torch.bfloat16, Device.of(cpu), number % 2 == 0)
        command = parse(command_in(command_line(problem)))
        again = command.problem(*command.passes, cpu)
        assert (again.direction, again.geometry.flops, again.channels_last) == (
            direction,
            g.flops,
            problem.channels_last,
        )
        if g.has_even_padding and len(g.input) > 1:
            assert again.geometry == g
