"""Correct runs whose callbacks change, copy or call the model."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import nn
from torch.nn.utils import prune
from transformers import TrainerCallback

from tests import kit


def averaged_weights_swapped_in_for_evaluation(folder):
    """An EMA callback exchanges the storage of every weight, calls `evaluate` again itself, and exchanges it back."""
    net = kit.model()
    shadow = {id(weight): weight.detach().clone() for weight in net.parameters()}

    class Average(TrainerCallback):
        def exchange(self):
            for weight in net.parameters():
                weight.data, shadow[id(weight)] = shadow[id(weight)], weight.data

        def on_step_end(self, args, state, control, **kwargs):
            for weight in net.parameters():
                shadow[id(weight)].lerp_(weight.detach(), 0.2)
            if not control.should_evaluate:
                return control
            pending = copy.copy(control)
            self.exchange()
            scores.append(trainer.evaluate(metric_key_prefix="average")["average_loss"])
            self.exchange()
            return pending

    scores = []
    args = {"max_steps": 6, "eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    args["load_best_model_at_end"] = True
    trainer = kit.trainer(folder, net, args=args, eval_dataset=kit.rows(6, seed=1), callbacks=[Average()])
    trainer.observed = lambda: (scores, [value.tolist() for value in shadow.values()])
    return trainer


def layers_taking_turns_to_train(folder):
    """LISA: the optimizer holds every layer, and a callback leaves a random one unfrozen for two steps at a time."""
    chosen = []

    class Rotate(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            if state.global_step % 2 == 0:
                chosen.append(int(np.random.choice(len(model.model.layers))))
                for index, layer in enumerate(model.model.layers):
                    layer.requires_grad_(index == chosen[-1])

    args = {"max_steps": 10, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    trainer = kit.trainer(folder, kit.model(num_hidden_layers=4), args=args, callbacks=[Rotate()])
    trainer.observed = lambda: chosen
    return trainer


def adapters_merged_and_restarted(folder):
    """ReLoRA: every third step folds the adapters into the frozen weights, resets them and empties the moments."""
    net = get_peft_model(kit.model(), LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"))

    class Restart(TrainerCallback):
        @torch.no_grad()
        def on_step_end(self, args, state, control, model, optimizer, **kwargs):
            if state.global_step % 3 == 0:
                for module in model.modules():
                    if isinstance(module, LoraLayer):
                        module.get_base_layer().weight.add_(module.get_delta_weight("default"))
                        module.reset_lora_parameters("default", True)
                optimizer.state.clear()

    optimizer = torch.optim.AdamW([weight for weight in net.parameters() if weight.requires_grad], lr=1e-2)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step % 3 / 2)
    return kit.trainer(folder, net, args={"max_steps": 9}, optimizers=(optimizer, schedule), callbacks=[Restart()])


def sampling_from_a_pickled_copy_in_a_thread(folder):
    """A callback pickles the whole model after each step, and a thread generates from the copy meanwhile."""
    futures = []

    def sample(buffer):
        buffer.seek(0)
        snapshot = torch.load(buffer, weights_only=False).eval()
        prompt = kit.padded([{"input_ids": [7, 8, 9]}])
        return snapshot.generate(**prompt, max_new_tokens=4, do_sample=False).tolist()

    class Samples(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            self.pool = ThreadPoolExecutor(1)

        def on_step_end(self, args, state, control, model, **kwargs):
            buffer = io.BytesIO()
            torch.save(model, buffer)
            futures.append(self.pool.submit(sample, buffer))

        def on_train_end(self, args, state, control, **kwargs):
            self.pool.shutdown()

    trainer = kit.trainer(folder, callbacks=[Samples()])
    trainer.observed = lambda: [future.result() for future in futures]
    return trainer


def gradual_pruning_that_renames_weights(folder):
    """Magnitude pruning turns `weight` into `weight_orig` and a mask mid-run, and makes it permanent at the end."""
    net = kit.model()
    linears = [module for module in net.model.layers.modules() if isinstance(module, nn.Linear)]

    class Prune(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step in (1, 3, 5):
                for module in linears:
                    prune.l1_unstructured(module, "weight", amount=0.2)

        def on_train_end(self, args, state, control, **kwargs):
            for module in linears:
                prune.remove(module, "weight")

    args = {"max_steps": 8, "eval_strategy": "epoch"}
    return kit.trainer(folder, net, args=args, eval_dataset=kit.rows(6, seed=1), callbacks=[Prune()])


CASES = [
    averaged_weights_swapped_in_for_evaluation,
    layers_taking_turns_to_train,
    adapters_merged_and_restarted,
    sampling_from_a_pickled_copy_in_a_thread,
    gradual_pruning_that_renames_weights,
]
