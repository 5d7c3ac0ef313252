"""The training loop: updates, validation and checkpoints."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import tqdm

import miniflow as flow
from miniflow.cli import run_folder
from miniflow.cli.corpus import Corpus
from miniflow.cli.packing import PackedCorpus
from miniflow.cli.ranks import Ranks
from miniflow.cli.recipe import Recipe
from miniflow.cli.run_folder import Metrics, append_metrics
from miniflow.cli.steps import check_state, make_optimizer, make_steps
from miniflow.distributed import ReduceOp
from miniflow.models import Decoder
from miniflow.models.export import UNFINISHED
from miniflow.models.files import CONFIG
from miniflow.models.snapshot import CHECKPOINT, snapshot

_SAMPLED_BATCHES = 20  # in each validation but the last, which takes all the batches
_LOOK_EVERY = 0.5  # seconds between readings of the loss, which make the host wait for the GPU
_SAVING_SHARE = 0.03  # the most of the run's time that saving takes, without --save-every
_BAR = "{percentage:3.0f}%|{bar}| step {n}/{total}{postfix}, {remaining} left"


class Trainer:
    def __init__(
        self,
        model: Decoder,
        corpus: Corpus | PackedCorpus,
        recipe: Recipe,
        folder: Path,
        text_digest: str,
        ranks: Ranks,
    ) -> None:
        self.model, self.corpus, self.recipe, self.folder = model, corpus, recipe, folder
        self.text_digest, self.device = text_digest, model.head.weight.device.type
        self.optimizer, self.ranks = make_optimizer(model, recipe), ranks
        self.scaler = flow.amp.GradScaler() if recipe.precision == "float16" else None
        self.update, self.measure = make_steps(
            model, self.optimizer, self.scaler, recipe, ranks.size > 1
        )
        self.windows = recipe.batch_size * recipe.accumulate
        self.step, self.saved_step, self.next_save_time = 0, 0, 0.0
        self.metrics: Metrics = []
        self.loss_sum = flow.zeros((), device=self.device)  # since the last line of metrics
        self.earlier_run: list[Path] = []  # files that --overwrite keeps until the first save

    def take_the_folder(self) -> None:
        """Clear the folder of what an earlier or interrupted run has left there."""
        run_folder.rewind(self.folder, self.metrics)
        for path in self.earlier_run:
            if path.name not in (CHECKPOINT, run_folder.METRICS):  # those have been replaced
                path.unlink(missing_ok=True)
        run_folder.drop_tokens_but(self.folder, self.corpus.path)
        self.earlier_run = []

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self.step = self.saved_step = checkpoint["step"]
        self.metrics = checkpoint["metrics"]
        for line in self.metrics:
            if not 0 <= line["step"] <= self.step or line["train_loss"] + line["val_loss"] < 0:
                raise ValueError(f"a line of its metrics cannot be {line}")
        if self.step < 0:
            raise ValueError(f"step cannot be {self.step}")
        self.loss_sum.copy_(checkpoint["loss_sum"])
        self.optimizer.load_state_dict(checkpoint["optimizer"])
        check_state(self.optimizer, self.step, may_skip=self.scaler is not None)
        if self.scaler:
            self.scaler.load_state_dict(checkpoint["loss_scaler"])
        flow.set_rng_state(checkpoint["random_state"])

    def save(self) -> None:
        """Write the checkpoint. The step alone gives the learning rate and the next batch."""
        if not self.ranks.leads:
            return
        started = time.perf_counter()
        self.check_finite("loss", self.loss_sum.item())
        # The last update may have ruined the weights, and no loss has shown it yet.
        norms = [p.detach().square().sum() for p in self.model.parameters() if p.requires_grad]
        self.check_finite("norm of the weights", flow.stack(norms).sum().item())
        state = {
            "recipe": self.recipe.stored(),
            "text_digest": self.text_digest,
            "step": self.step,
            "metrics": self.metrics,
            "loss_sum": self.loss_sum,
            "optimizer": self.optimizer.state_dict(),
            "random_state": flow.get_rng_state(),
        }
        if self.scaler:
            state["loss_scaler"] = self.scaler.state_dict()
        flow.save(snapshot(self.model) | state, self.folder / CHECKPOINT)
        if (self.folder / CONFIG).exists():
            (self.folder / UNFINISHED).touch()
        if self.earlier_run:
            self.take_the_folder()
        self.saved_step = self.step
        self.next_save_time = started + (time.perf_counter() - started) / _SAVING_SHARE

    def check_finite(self, name: str, value: float) -> None:
        if not math.isfinite(value):
            kept = f"{self.folder / CHECKPOINT} keeps step {self.saved_step}"
            if self.saved_step:  # a finished model in the folder is worth more than that checkpoint
                (self.folder / UNFINISHED).unlink(missing_ok=True)
            raise FloatingPointError(
                f"training diverged: the {name} is non-finite ({value}) by step {self.step}; "
                f"{kept if self.saved_step else 'no checkpoint was saved'}. Try a lower --lr"
            )

    def run(self, should_stop: Callable[[], bool]) -> bool:
        """Train to the last step, or until asked to stop, and save. Returns whether it finished."""
        recipe, ranks = self.recipe, self.ranks
        ranks.part_random_streams()
        batches = self.corpus.batches(self.windows, recipe.seed, self.step, self.device)
        if recipe.pretrained and not self.step:
            self.log_the_start(should_stop)
        self.since_line = self.since_look = (self.step, time.perf_counter())
        self.sum_at_look = self.loss_sum.item()
        # A log file gets a line every half minute, where a terminal gets a moving bar.
        pace = 0.1 if sys.stderr.isatty() else 30
        with tqdm(total=recipe.steps, initial=self.step, bar_format=_BAR, mininterval=pace) as bar:
            while True:
                last = self.step == recipe.steps
                due = self.step > self.logged_step and (last or self.step % recipe.eval_every == 0)
                if due or time.perf_counter() - self.since_look[1] > _LOOK_EVERY:
                    self.look(bar)
                if due:
                    self.log(None if last else _SAMPLED_BATCHES, should_stop)
                if last or any(ranks.gather(should_stop())):
                    break
                if recipe.save_every:
                    if self.step > self.saved_step and self.step % recipe.save_every == 0:
                        self.save()
                elif due and time.perf_counter() >= self.next_save_time:
                    self.save()
                for group in self.optimizer.param_groups:
                    group["lr"] = recipe.learning_rate(self.step)
                loss = self.update(*ranks.share(next(batches)))
                self.loss_sum += ranks.reduced(loss, ReduceOp.AVG)
                self.step += 1
        self.save()
        return self.logged_step == recipe.steps

    @property
    def logged_step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    def speed(self, since: tuple[int, float]) -> float:
        """Tokens a second of wall-clock time, which includes validation and saving."""
        (step, moment), tokens = since, self.windows * self.corpus.mean_length
        return (self.step - step) * tokens / (time.perf_counter() - moment)

    def look(self, bar: tqdm[Any]) -> None:
        """Read the loss, and show it."""
        total = self.loss_sum.item()
        self.check_finite("loss", total)
        if steps := self.step - self.since_look[0]:
            loss, speed = (total - self.sum_at_look) / steps, self.speed(self.since_look)
            bar.set_postfix_str(f"loss {loss:.3f}, {speed:,.0f} tokens/s", refresh=False)
            bar.update(steps)
        self.since_look, self.sum_at_look = (self.step, time.perf_counter()), total

    def log(self, batches: int | None, should_stop: Callable[[], bool]) -> None:
        speed = self.speed(self.since_line)
        self.since_line = (self.step, time.perf_counter())
        if (val_loss := self.validate(batches, should_stop)) is not None:
            train_loss = self.loss_sum.item() / (self.step - self.logged_step)
            self.write_line(train_loss, val_loss, speed)
            self.loss_sum.zero_()
            self.sum_at_look = 0.0

    def log_the_start(self, should_stop: Callable[[], bool]) -> None:
        """Log a pretrained model's losses before the first update."""
        if not self.metrics and (val_loss := self.validate(_SAMPLED_BATCHES, should_stop)):
            batch = next(self.corpus.batches(self.windows, self.recipe.seed, 0, self.device))
            passes = self.recipe.accumulate * self.ranks.size
            losses = [self.evaluate(*part) for part in zip(*(x.chunk(passes) for x in batch))]
            self.write_line(flow.stack(losses).mean().item(), val_loss, 0.0)

    def write_line(self, train_loss: float, val_loss: float, speed: float) -> None:
        losses = {"train_loss": round(train_loss, 6), "val_loss": round(val_loss, 6)}
        self.metrics.append({"step": self.step, **losses, "tokens_per_s": round(speed, 1)})
        if self.ranks.leads and not self.earlier_run:
            append_metrics(self.folder, self.metrics[-1])
        tqdm.write(f"step {self.step}: train loss {train_loss:.4f}, val loss {val_loss:.4f}")

    def validate(self, limit: int | None, should_stop: Callable[[], bool]) -> float | None:
        """The mean loss over `limit` batches or all of them. None if the run is asked to stop."""
        total, ranks = flow.zeros((), device=self.device), self.ranks
        batches = self.corpus.validation_batches(self.recipe.batch_size, limit, self.device)
        mine, stopped = batches[ranks.rank :: ranks.size], False
        for *batch, count in tqdm(mine, "validating", delay=3, leave=False, disable=None):
            if stopped := should_stop():
                break
            total += self.evaluate(*batch) * count
        if any(ranks.gather(stopped)):
            return None
        loss_sum = sum(ranks.gather(total.item()))
        self.check_finite("validation loss", loss_sum)
        return loss_sum / sum(count for *_, count in batches)

    @flow.no_grad()
    def evaluate(self, *batch: flow.Tensor) -> flow.Tensor:
        self.model.eval()
        loss = self.measure(*batch)
        self.model.train()
        return loss
