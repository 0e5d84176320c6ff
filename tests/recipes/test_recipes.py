"""Runs each block of docs/recipes.md on the host library, given the names that it leaves open."""

import os
import re

import pytest

import ncclink
from tests.doubles import ROOT
from tests.support.processes import LOOPBACK, TIMEOUT

PAGE = (ROOT / "docs/recipes.md").read_text()
RECIPES = dict(re.findall(r"^## (\w+)\n.*?```python\n(.*?)```", PAGE, re.M | re.S))
SETTINGS = LOOPBACK | {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "ACCELERATE_USE_CPU": "1",
    "HF_HUB_OFFLINE": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray then stays on loopback, instead of finding its address by a route to a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def run(body, ranks, folder):
    def in_folder():
        os.chdir(folder)
        return body()

    return ncclink.testing.run(in_folder, ranks, TIMEOUT, env=SETTINGS | {"HOME": str(folder)})


def train(name, backend):
    """Returns the backend that was used, and the weights before and after."""
    import torch
    import torch.distributed as dist

    base = __import__("lightning").LightningModule if name == "Lightning" else torch.nn.Module

    class Model(base):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def forward(self, x, labels):
            used.add(dist.get_backend())
            return {"loss": (self.layer(x) - labels).square().mean()}

        def training_step(self, batch):
            return self(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    torch.manual_seed(0)
    model, used = Model(), set()
    before = model.layer.weight.tolist()
    dataset = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(32, 4)]
    names = {"model": model, "dataset": dataset, "optimizer": model.configure_optimizers()}
    names["loader"] = torch.utils.data.DataLoader(dataset, batch_size=4)
    exec(RECIPES[name].replace('"ncclink"', f'"{backend}"'), names)
    dist.destroy_process_group()
    return used, before, model.layer.weight.tolist()


def test_each_recipe_has_a_test():
    assert list(RECIPES) == ["Trainer", "accelerate", "Lightning", "Ray", "Dask"]


@pytest.mark.parametrize("name", ["Trainer", "accelerate", "Lightning"])
def test_a_framework_learns_the_same_weights_as_on_gloo(name, tmp_path):
    (used, before, ours), peers = run(lambda: train(name, "ncclink"), 2, tmp_path)
    (used_instead, _, wanted), _ = run(lambda: train(name, "gloo"), 2, tmp_path)
    assert (used, used_instead) == ({"ncclink"}, {"gloo"})
    assert before != ours == wanted == peers[2]


def test_rays_actors_meet_by_invitation(tmp_path):
    def body():
        import ray

        del os.environ["CUDA_VISIBLE_DEVICES"]  # Ray hands out two GPUs, which need not exist
        ray.init(
            "local", num_cpus=2, num_gpus=2, include_dashboard=False, object_store_memory=10**8
        )
        try:
            exec(RECIPES["Ray"].replace('"cuda"', '"cpu"'), names := {"__name__": "__main__"})
            return names["totals"], [node["NodeManagerAddress"] for node in ray.nodes()]
        finally:
            ray.shutdown()

    # Without this file Ray asks the clouds' metadata services, even with its statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    assert run(body, 1, tmp_path) == [([3, 3], ["127.0.0.1"])]


def test_dasks_workers_meet_by_invitation_and_do_so_again(tmp_path):
    def body():
        from distributed import Client, LocalCluster

        local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        local |= {"scheduler_kwargs": {"dashboard": False}, "worker_dashboard_address": None}
        with LocalCluster(n_workers=3, threads_per_worker=1, **local) as cluster:
            with Client(cluster) as client:
                names, results = {"__name__": "__main__", "client": client}, []
                for _ in range(2):
                    exec(RECIPES["Dask"].replace("cupy", "numpy"), names)
                    results.append(names["totals"])
                return results

    assert run(body, 1, tmp_path) == [[[6, 6, 6]] * 2]
