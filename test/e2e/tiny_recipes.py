"""What the tests of the ELECTRA and ABNet recipes share: tiny BERTs, and training in PyTorch."""

import numpy as np
import torch
import transformers

import draws
import pytorch_reference as pytorch
import starting
import text_tasks
from nebula import job as jobs
from nebula.inputs import Inputs

STEPS = 4
TRAIN = pytorch.TRAIN | {"steps": STEPS, "micro_batches": 2, "seed": 3}


def write_bert(folder, seed, **changes):
    text_tasks.write_description("bert", folder)
    torch.manual_seed(seed)
    config = transformers.AutoConfig.from_pretrained(folder, **changes)
    transformers.BertForMaskedLM(config).save_pretrained(folder)


def export(job, *overrides):
    """Each model's starting weights. Exported here, the commands need not import PyTorch."""
    inputs = Inputs(jobs.load(job, overrides))
    return {
        model.name: {name: torch.from_numpy(it) for name, it in starting.weights(source).items()}
        for model, source in zip(inputs.job.models, inputs.models, strict=True)
    }


def batch(rows, size, step, data_set=0):
    """The rows of a step, which counts from 1, each with its key."""
    starts = range(0, len(rows), size)
    start = starts[(step - 1) % len(starts)]
    chosen = rows[start : start + size]
    seed = TRAIN["seed"] + (data_set << 48)
    return zip(chosen, draws.row_keys(seed, step, len(chosen)), strict=True)


def shuffled_words(ids, special, key, model):
    """The positions of a row's words, in the order of the model's first draw."""
    order = np.argsort(draws.uniform(key, 1, [len(ids)], model), kind="stable")
    return [int(position) for position in order if ids[position] not in special]


class Trainer:
    """One loss with its own optimizer, schedule and clipping."""

    def __init__(self, weights, rate_factor=1):
        self.weights, self.losses, self.first_gradients = weights, [], None
        rate = rate_factor * TRAIN["learning_rate"]
        self.optimizer = torch.optim.AdamW(
            weights.values(), rate, weight_decay=TRAIN["weight_decay"]
        )
        self.schedule = transformers.get_linear_schedule_with_warmup(self.optimizer, 0, STEPS)

    def step(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.losses.append(loss.item())
        torch.nn.utils.clip_grad_norm_(self.weights.values(), 1.0)
        self.first_gradients = self.first_gradients or {
            name: weight.grad.numpy().copy()
            for name, weight in self.weights.items()
            if weight.grad is not None
        }
        self.optimizer.step()
        self.schedule.step()


def named(prefix, weights):
    return {f"{prefix}/{name}": weight for name, weight in weights}


def linear(weights, name, states):
    return states @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]
