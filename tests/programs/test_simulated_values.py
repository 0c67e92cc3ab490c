"""What a simulated rank cannot know, and which ranks stand for the others."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardviz as sv
from tests.programs.parallel_model import Mix, train


def warnings_of(report):
    return [one for one in report.findings if one.severity != "info"]


def activations():
    return nn.Linear(64, 64)(torch.randn(256, 64))


def sized_by_a_mask():
    x = activations()
    dist.all_reduce(x[x[:, 0] > 0].detach())


def sized_by_a_number():
    dist.all_reduce(torch.ones(int(activations().abs().sum().item()) + 1))


def behind_a_branch():
    if activations().sum() > 0:
        dist.barrier()
    dist.all_reduce(torch.ones(4))


@pytest.mark.parametrize("step", [sized_by_a_mask, sized_by_a_number, behind_a_branch])
def test_a_made_up_value_that_changes_a_collective_is_a_warning(step):
    (warning,) = warnings_of(sv.programs.trace(step, world_size=8))
    assert warning.code == "value-assumed" and "test_simulated_values.py:" in warning.message


def test_one_that_changes_none_is_no_finding():
    def step():
        x = activations()
        nn.init.trunc_normal_(torch.empty(64, 64))
        while torch.randn(4096).gt(4).any():
            pass
        loss = x[x > 0].sum()
        dist.all_reduce(loss.detach())
        if torch.isnan(loss) or loss.item() > 10:
            print(f"{loss.item():.2f}", x[0].tolist())
        dist.all_reduce(torch.ones(int(torch.arange(5).sum())))

    report = sv.programs.trace(step, world_size=8)
    assert report.findings == [] and report.moved_bytes == 2 * 7 * 4 * (1 + 10)


def test_routing_is_balanced_whatever_the_router():
    def step():
        tokens = activations()
        chosen = nn.Linear(64, 16)(tokens).softmax(-1).topk(2).indices.flatten()
        sent = torch.histc(chosen, 16, 0, 16)
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
        sizes = received.tolist()
        sorted_tokens = tokens[chosen.argsort() // 2].detach()
        dist.all_to_all_single(
            tokens.new_empty(sum(sizes), 64), sorted_tokens, sizes, sent.tolist()
        )

    report = sv.programs.trace(step, world_size=16)
    assert [one.code for one in report.findings] == ["routing-assumed"]
    assert report.collectives[["bytes_per_rank", "note"]].to_numpy().tolist() == [
        [2 * 256 * 64 * 4 * 15 / 16, "Routing is taken to be balanced."],
        [15 * 8, ""],
    ]


def test_each_stage_of_a_large_pipeline_has_its_own_memory():
    report = sv.programs.trace(train, Mix(pp=4, replicas=64), world_size=256)
    layer = 4 * (2 * 8 + 2 * 8 * 32 + 32 + 8)
    expected = [layer * layers for layers in (1, 2, 1, 1) for _ in range(64)]
    assert list(report.memory["parameter_bytes"]) == expected and not warnings_of(report)
    sends = report.collectives[report.collectives["kind"] == "send"]
    assert sends["moved_bytes"].sum() == 64 * 3 * 2 * (8 * 4 * 8 * 4)


def test_ranks_with_another_role_are_found():
    def step():
        trainers, evaluators = dist.new_group(range(100)), dist.new_group(range(100, 128))
        is_trainer = dist.get_rank() < 100
        dist.all_reduce(
            torch.ones(10 if is_trainer else 1), group=trainers if is_trainer else evaluators
        )

    assert sv.programs.trace(step, world_size=128).moved_bytes == 2 * 99 * 40 + 2 * 27 * 4


def test_simulated_ranks_that_disagree():
    report = sv.programs.trace(lambda: dist.get_rank() or dist.barrier(), world_size=64)
    assert report.findings[0].code == "ranks-part"
