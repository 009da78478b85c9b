"""Two gloo processes on the loopback interface train each model to the weights that stock reaches."""

import copy
import datetime
import itertools

import torch
from networks import flattened, is_fused, lively, train_step
from reference import assert_close
from test_fuse import Block
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import torch_miconv as mc


def ddp(model):
    return nn.parallel.DistributedDataParallel(model)


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return model


def flat_sharded(model):
    policy = distributed.fsdp.wrap.ModuleWrapPolicy([Block])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))


def trained(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(3):
        train_step(model, x, optimizer)
    return model


def local_state(model):
    tensors = itertools.chain(model.parameters(), model.buffers())
    return flattened(each.to_local() if hasattr(each, "to_local") else each for each in tensors)


def worker(rank, store):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), 2, rank)
    torch.manual_seed(0)
    stock = lively(nn.Sequential(Block(), Block())).double()
    x = torch.randn(2, 3, 4, 5, 5, dtype=torch.float64)[rank]
    alone = local_state(trained(copy.deepcopy(stock), x))
    for wrap in (ddp, sharded, flat_sharded):
        expected = local_state(trained(wrap(copy.deepcopy(stock)), x))
        assert expected.shape != alone.shape or not torch.allclose(expected, alone)
        for rewrite in (mc.convert, mc.fuse):
            model = trained(wrap(rewrite(copy.deepcopy(stock))), x)
            assert_close(local_state(model), expected, 1e-10, f"{wrap.__name__} {rewrite.__name__}")
        assert is_fused(train_step, model, x)
    distributed.destroy_process_group()


def test_ddp_and_fsdp_train_as_stock_does(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), nprocs=2)
