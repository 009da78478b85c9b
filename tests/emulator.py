"""Runs programs on aarch64 under qemu-user: cross-compiles their units, and pipes their buffers through."""

import array
import functools
import subprocess
from pathlib import Path
from types import SimpleNamespace

import torch

from torch_miconv.native import extension, program

COMPILER, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"


def integers(*values):
    return array.array("q", values).tobytes()


def counted(items):
    return integers(len(items)) + (items if isinstance(items, bytes) else integers(*items))


class Emulator:
    def __init__(self, folder):
        self.folder, self.libraries = folder, {}
        runner = self.compile(
            Path(__file__).with_name("step_runner.cpp"), "runner", "-std=c++17", "-O1", "-ldl"
        )
        libc = subprocess.check_output([COMPILER, "-print-file-name=libc.so.6"], text=True).strip()
        command = [QEMU, "-L", Path(libc).resolve().parents[1], runner]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def compile(self, source, name, *flags):
        subprocess.run(
            [COMPILER, source, *flags, f"-I{extension.CSRC}", "-o", self.folder / name], check=True
        )
        return self.folder / name

    def library(self, unit):
        if unit not in self.libraries:
            name = f"{unit.name}-{len(self.libraries)}.so"
            self.libraries[unit] = self.compile(
                extension.CSRC / unit.source, name, *unit.flags, "-shared", "-fPIC"
            )
        return self.libraries[unit]

    def load(self, described, label):
        """In place of Program.load."""
        steps = integers(len(described.steps))
        for unit, kernel, arguments in described.steps:
            steps += counted(bytes(self.library(unit))) + counted(kernel.encode()) + integers(len(arguments))
            for name, value in arguments.items():
                steps += counted(name.encode()) + counted(program._integers(value))
        remote = SimpleNamespace(run=functools.partial(self.run, steps))
        return program.NativeLaunch(label, (), remote, described._outputs, described.workspace_bytes)

    def run(self, steps, inputs, outputs, workspace, scalars, *_):
        """Whole storages travel, so that the guard bytes around a tensor still catch a stray write."""
        slots = [*enumerate(inputs), *enumerate(outputs, program.FIRST_OUTPUT_SLOT)]
        slots += [(program.WORKSPACE_SLOT, workspace)] * (workspace is not None)
        storages = [torch.tensor([], dtype=torch.uint8).set_(t.untyped_storage()).numpy() for _, t in slots]
        send = self.process.stdin.write
        send(steps + integers(len(scalars)) + array.array("d", scalars).tobytes() + integers(len(slots)))
        for (slot, tensor), storage in zip(slots, storages, strict=True):
            send(integers(slot, tensor.storage_offset() * tensor.itemsize) + counted(storage.tobytes()))
        self.process.stdin.flush()
        for storage in storages:
            if self.process.stdout.readinto(storage) != len(storage):
                raise RuntimeError(f"the emulated kernel ended with status {self.process.wait()}")
