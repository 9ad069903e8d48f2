"""Hugging Face's `Trainer` on a plan, against the same trainer on one process."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy, kl_div

import ckptsolve
import fxmeta
from fxmeta import BudgetError
from fxmeta.hardware import Rise
from support import models
from support.launching import launched
from support.parity import assert_close
from support.ranks import on_ranks, parallel
from support.trainers import (
    assert_same_outcome,
    assert_trains_as_one_process,
    llama,
    one_process,
    outcome,
    planned,
    rows,
    settings,
    tokenizer,
)


def stock(folder, ranks, model=None, loss=None, masks=False, counts=(19, 7), extra=None, **changes):
    """By default neither dataset divides into batches."""
    import transformers as hf

    words = tokenizer()
    words.mask_token = "w4"
    collator = hf.DataCollatorForLanguageModeling(words, mlm=masks, mlm_probability=0.5)
    kind = type("Custom", (hf.Trainer,), {"compute_loss": loss}) if loss else hf.Trainer
    arguments = hf.TrainingArguments(**settings(folder, ranks, **changes))
    model = llama() if model is None else model()
    extra = extra(model) if extra else {}
    trainer = kind(model, arguments, collator, *map(rows, counts), **extra)
    trainer.calls = []
    return trainer


@on_ranks(2)
def test_a_trainer_logs_saves_and_resumes_as_one_process(tmp_path):
    import transformers

    build = partial(stock, include_num_input_tokens_seen=True, load_best_model_at_end=True)
    build = partial(build, greater_is_better=True, metric_for_best_model="loss")
    want = one_process(build, tmp_path)
    with launched():
        trainer = planned(build, tmp_path)
        assert trainer.plan.accumulate and isinstance(trainer.model.lm_head.weight, DTensor)
        assert_same_outcome(outcome(trainer), want)
        trainer.save_model(tmp_path / "saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    for name, value in saved.state_dict().items():
        assert_close(value, want[name], name)
    # Each side goes on from the other's checkpoint.
    assert_same_outcome(one_process(build, tmp_path, tmp_path / "planned/checkpoint-2"), want)
    with launched():
        resumed = planned(build, tmp_path, strategy="tensor")
        assert_same_outcome(outcome(resumed, tmp_path / "plain-0/checkpoint-2"), want)


@on_ranks(2)
def test_a_trainer_trains_saves_and_resumes_with_offloaded_weights(tmp_path):
    build = partial(stock, model=partial(llama, width=64, hidden=512))
    want, options = one_process(build, tmp_path), {"offload": "all", "budget": "1.25MiB"}
    for resume in (None, tmp_path / "planned/checkpoint-2"):
        with launched():
            trainer = planned(build, tmp_path, micro_batches=1, solver="rotor", **options)
            assert trainer.plan.offloaded["gradients"]
            assert_same_outcome(outcome(trainer, resume), want)


def weighted_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    """A mean that the ranks' own means wouldn't give."""
    labels = inputs.pop("labels")
    self.calls.append(len(self.calls))
    outputs = model(**inputs)
    loss = cross_entropy(outputs.logits.mT, labels, torch.linspace(0.1, 3, 96)) * len(self.calls)
    return (loss, outputs) if return_outputs else loss


def with_metrics(model):
    def metrics(found):
        return {"right": (found.predictions.argmax(-1) == found.label_ids).sum() + len(found[0])}

    groups = [{"params": [p], "lr": 0.01 * i} for i, p in enumerate(model.parameters())]
    optimizer = torch.optim.Adagrad(groups, initial_accumulator_value=0.1)
    return dict(compute_metrics=metrics, optimizers=(optimizer, None))


@on_ranks(2)
def test_a_subclass_with_its_own_loss_metrics_optimizer_and_random_masks(tmp_path):
    build = partial(stock, loss=weighted_loss, masks=True, extra=with_metrics, max_steps=3)
    assert_trains_as_one_process(build, tmp_path)


@on_ranks(2)
def test_a_stream_is_evaluated_and_then_predicted_as_by_one_process(tmp_path):
    import datasets

    def results(trainer):
        stream = datasets.Dataset.from_list(rows(7)).to_iterable_dataset()
        return trainer.evaluate(stream)["eval_loss"], trainer.predict(rows(3)).predictions

    with launched(alone=True):
        want = results(stock(tmp_path, 1))
    with launched():
        got = results(planned(stock, tmp_path))
    for pair in zip(got, want, strict=True):
        assert_close(*map(torch.tensor, pair))


def through_the_backbone(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    labels = inputs.pop("labels")
    logits = model.model(**inputs).last_hidden_state @ model.lm_head.weight.T
    loss = cross_entropy(logits.mT, labels, reduction="sum") / num_items_in_batch
    return loss * self.accelerator.num_processes


@on_ranks(2)
def test_a_loss_that_calls_the_backbone_has_it_planned(tmp_path):
    build = partial(stock, loss=through_the_backbone, eval_strategy="no", max_steps=2)
    want = one_process(build, tmp_path)
    with launched():
        trainer = planned(build, tmp_path)
        assert "layers.0" in str(trainer.plan)
        with pytest.warns(UserWarning, match="outside the plan") as told:
            assert_same_outcome(outcome(trainer), want)
    assert {str(each.message).split(" runs")[0] for each in told} == {
        "A weight's use in compute_loss"
    }


@on_ranks(2)
def test_with_local_batches_a_routers_loss_counts_once(tmp_path):
    def experts():
        sizes = dict(layers=1, output_router_logits=True, router_aux_loss_coef=1.0)
        return models.mixtral(**sizes).model

    def build(folder, ranks):
        trainer = stock(folder, ranks, experts, counts=(16,), eval_strategy="no", max_steps=2)
        trainer.data_collator.pad_to_multiple_of = 16
        return trainer

    assert_trains_as_one_process(build, tmp_path, batch="local")


@on_ranks(1)
def test_one_process_keeps_plain_weights_and_the_trainers_precision(tmp_path):
    build = partial(stock, bf16=True, max_steps=2, activation_checkpointing=True)
    want = one_process(build, tmp_path)
    with launched(alone=True):
        trainer = build(tmp_path / "planned", 1)
        from shardruntime.integrations.transformers import parallelize_trainer

        kind, forward = type(trainer), trainer.model.forward
        with pytest.raises(BudgetError) as refusal:
            parallelize_trainer(trainer, budget=1000, measure=False)
        assert type(trainer) is kind and trainer.model.forward == forward
        assert trainer.args.activation_checkpointing
        parallelize_trainer(trainer, budget=refusal.value.minimum_bytes, measure=False)
        assert "bfloat16" in str(trainer.plan) or "bf16" in str(trainer.plan)
        assert type(trainer.model.lm_head.weight) is torch.nn.Parameter
        assert_same_outcome(outcome(trainer), want, 2e-2)


@on_ranks(1)
def test_the_budget_has_room_for_a_loss_on_the_logits_of_evaluation(tmp_path):
    def build(folder, ranks):
        sizes = dict(per_device_train_batch_size=1, per_device_eval_batch_size=7)
        model = partial(llama, vocab=20_000, width=8, heads=2)
        return stock(folder, ranks, model, label_smoothing_factor=0.1, **sizes)

    with launched(alone=True):
        with pytest.raises(BudgetError) as refusal:
            planned(build, tmp_path, budget="16MiB", measure=True)
        assert "per_device_eval_batch_size" in refusal.value.__notes__[0]
        budget = refusal.value.minimum_bytes
        del refusal
        trainer = planned(build, tmp_path, budget=budget, measure=True)
        with Rise("cpu") as rise:
            trainer.evaluate()
        assert 0.7 * budget < rise.peak_bytes < budget


def distilled(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    """It holds more copies of the logits than a cross-entropy does."""
    del inputs["labels"]
    with torch.no_grad():
        taught = self.teacher(**inputs).logits
    logits = model(**inputs).logits
    pairs = ((logits / heat, taught / heat) for heat in (1, 2, 4))
    return sum(kl_div(x.log_softmax(-1), y.softmax(-1), reduction="sum") for x, y in pairs)


def distilling(folder, ranks):
    model = partial(llama, vocab=1000, layers=4, hidden=2048)
    steps = dict(max_steps=3, eval_strategy="no", save_strategy="no")
    trainer = stock(folder, ranks, model, distilled, **steps)
    trainer.train_dataset, trainer.teacher = rows(4, 100, 1) * 6, model(seed=1)
    return trainer


@on_ranks(2)
def test_a_teacher_and_a_large_loss_get_room_in_the_budget(tmp_path):
    want = one_process(distilling, tmp_path)
    with launched():
        trainer = planned(distilling, tmp_path, budget="58MB")
        with pytest.warns(UserWarning, match="compute_loss needs .* beside the model"):
            assert_same_outcome(outcome(trainer), want)
        del want
        assert 0.7 * 58e6 < fxmeta.measure_peak(trainer.train) <= 58e6


@on_ranks(1)
def test_a_loss_that_leaves_no_room_for_a_plan_is_refused(tmp_path):
    with launched(alone=True):
        with pytest.raises(BudgetError) as refusal:
            planned(distilling, tmp_path, budget=1000)
        trainer = planned(distilling, tmp_path, budget=refusal.value.minimum_bytes)
        with pytest.warns(UserWarning, match="compute_loss needs"), pytest.raises(BudgetError):
            trainer.train()


@on_ranks(1)
def test_a_teacher_in_a_closure_gets_room_in_the_budget(tmp_path):
    def least(teacher):
        def loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = model(**inputs).logits
            return (logits - teacher(logits)).square().mean()

        with pytest.raises(BudgetError) as refusal:
            planned(partial(stock, loss=loss), tmp_path, budget=1000)
        return refusal.value.minimum_bytes

    with launched(alone=True):
        teacher = torch.nn.Linear(96, 96, bias=False).requires_grad_(False)
        assert least(teacher) - least(torch.nn.Identity()) == teacher.weight.nbytes


def taught(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    logits = model(**inputs).logits
    return (logits - self.teacher(logits)).square().mean()


def teach(trainer, width):
    torch.manual_seed(0)
    layers = torch.nn.Linear(96, width), torch.nn.Linear(width, 96)
    trainer.teacher = torch.nn.Sequential(*layers).requires_grad_(False)
    return trainer


@on_ranks(2)
def test_a_teacher_that_comes_after_planning_gets_room_or_is_refused(tmp_path):
    build = partial(stock, loss=taught, max_steps=2, eval_strategy="no", save_strategy="no")
    want = one_process(lambda *where: teach(build(*where), 512), tmp_path)
    with launched():
        trainer = teach(planned(build, tmp_path, budget="4MB"), 512)
        assert_same_outcome(outcome(trainer), want)
        if dist.get_rank() == 1:  # No loss calls it, and the other rank doesn't have it.
            trainer.average = torch.nn.Linear(1024, 1024)
        with pytest.raises(BudgetError) as refusal:
            trainer.train()
        assert refusal.value.minimum_bytes > 4 * (1024 * 1024 + 2 * 96 * 512)


class Centre:
    def __init__(self):
        self.calls, self.value = 0, torch.zeros(96)
        self.scales = torch.nn.ParameterList([torch.ones(96), torch.ones(96)])


def centred(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    """Its state is inside another object, and changes on both sides of the model's call."""
    labels, centre = inputs.pop("labels"), self.centre
    centre.calls += 1
    centre.value[centre.calls] += 1
    first, second = centre.scales.parameters()
    first.data.mul_(1.5)
    second.data = second.data * 1.5
    outputs = model(**inputs)
    loss = cross_entropy((outputs.logits * first * second - centre.value).mT, labels)
    centre.value += outputs.logits.detach().mean((0, 1))
    return (loss, outputs) if return_outputs else loss


@on_ranks(2)
def test_planning_leaves_the_state_of_a_loss_as_it_was(tmp_path):
    def build(folder, ranks):
        trainer = stock(folder, ranks, loss=centred, max_steps=2)
        trainer.centre = Centre()
        return trainer

    assert_trains_as_one_process(build, tmp_path)


@on_ranks(1)
def test_a_stock_trainer_takes_what_fit_returns(tmp_path):
    import transformers

    def fitted():
        batch = models.text_batch(4, 16, 96)
        return ckptsolve.fit(llama(), kwargs=batch, budget="1GiB", measure=False, accumulate=True)

    want = one_process(partial(stock, max_steps=2), tmp_path)
    with launched(alone=True):
        assert_same_outcome(outcome(stock(tmp_path / "fit", 1, fitted, max_steps=2)), want)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "fit/checkpoint-2")
    assert_close(saved.lm_head.weight, want["lm_head.weight"])


def reduces(self, model, inputs, **_):
    return model(**inputs).loss * dist.get_world_size()


@on_ranks(2)
def test_what_would_give_other_numbers_is_refused(tmp_path):
    import accelerate
    import transformers

    from shardruntime.integrations.transformers import parallelize_trainer

    module = parallel(models.mlp())
    with launched():
        for wrap in (
            lambda: stock(tmp_path, 2, lambda: module),
            lambda: torch.nn.parallel.DistributedDataParallel(module),
            lambda: torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(module)),
            lambda: accelerate.Accelerator(cpu=True).prepare(module),
        ):
            with pytest.raises(RuntimeError, match=r"parallelize_trainer\(trainer, budget"):
                wrap()
        arguments = transformers.TrainingArguments(**settings(tmp_path, 2, eval_strategy="no"))
        with pytest.raises(ValueError, match="model_init"):
            parallelize_trainer(transformers.Trainer(args=arguments, model_init=lambda: llama()))
        with pytest.raises(ValueError, match=r"get_world_size.*batch='local'"):
            parallelize_trainer(stock(tmp_path, 2, loss=reduces))
        with pytest.raises(TypeError, match="no option 'budgt'"):
            parallelize_trainer(stock(tmp_path, 2), budgt=1)


@pytest.mark.parametrize("kind", ["list", "arrow", "stream"])
def test_the_largest_batch_has_the_longest_of_each_field_and_a_padded_row(kind):
    import datasets

    from shardruntime.integrations.trainer_batches import largest_batch

    def collate(calls, examples):
        calls.append(examples)
        pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
        return {key: pad([torch.tensor(example[key]) for example in examples]) for key in "ab"}

    examples = [{"a": [1] * (20 + i % 7), "b": [1] * (2 + i % 3)} for i in range(200)]
    examples[150:152] = {"a": [1] * 40, "b": [1]}, {"a": [1], "b": [1] * 9}
    arrow = datasets.Dataset.from_list(examples).shuffle(seed=0)
    dataset = {"list": examples, "arrow": arrow, "stream": arrow.to_iterable_dataset()}[kind]
    collator = partial(collate, calls := [])
    batch = largest_batch(torch.utils.data.DataLoader(dataset, 4, collate_fn=collator), 1)
    assert not calls  # The trainer's own collator is as it was.
    assert batch["a"].shape == (4, 40) and batch["b"].shape == (4, 9) and not batch["a"].all()
