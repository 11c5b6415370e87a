"""The hf task: fine-tune a Hugging Face causal language model on text or on chats, whole or with LoRA."""

import functools
import os
import warnings
import zlib
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from multinode.errors import InputError, need
from multinode.formats import cache, rows, sources, tokenizing
from multinode.tasks import Task, chunked_loss, flag
from multinode.tasks.hf import chat, packing, parallel, pretrained
from multinode.tasks.hooks import ExactMetrics, TensorParallel
from multinode.tasks.loading import overridden
from multinode.tasks.text import TextTask

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()  # every rank would draw its own

# Their loss is the plain cross-entropy of the output layer, which we can therefore compute in chunks.
PLAIN_LOSS = ("gpt2", "llama", "mistral", "phi3", "qwen2", "qwen3")


class HFTask(TextTask, TensorParallel):
    model: str = flag("distilbert/distilgpt2", "a name on the Hugging Face Hub, or a folder")
    seq_len: int = flag(
        256, "tokens in a row; longer text makes more rows, and a longer chat is cut", at_least=2
    )
    text_field: str = flag("text", "the column to train on, which may hold text or messages")
    chat: bool = flag(False, "train on a row's chat columns even if it also has a `text`")
    pack: bool | None = flag(
        None, "fill each row with several samples; by default for chats, and not for text"
    )
    lora_rank: int = flag(0, "train only LoRA adapters of this rank, on every linear layer", at_least=0)
    lora_alpha: float | None = flag(
        None, "the adapters are scaled by alpha / rank; by default 2 x rank", above=0
    )

    pretrained = True
    preparing = False  # only prepare() reports on the data
    places = cast(dict[str, tuple[str, str]] | None, None)  # where initialize() finds each tensor

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A model of its own needs real weights.
        if "build_model" in vars(cls) and "initialize" not in vars(cls):
            cls.initialize = Task.initialize  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        super().__post_init__()
        # A subclass may pass the whole batch to its model, or do more with the logits.
        changed = any(overridden(self, name) for name in ("build_model", "collate", "loss", "metrics"))
        self.unchanged = not changed and not isinstance(self, ExactMetrics)
        if os.path.isdir(folder := os.path.expanduser(self.model)):
            self.model = os.path.abspath(folder)  # so that the run resumes from anywhere
        if self.lora_alpha and not self.lora_rank:
            raise InputError("--lora_alpha applies only with --lora_rank")

    def prepare(self) -> None:
        """Download and tokenize. After this, no rank needs the network."""
        if self.lora_rank:
            need("peft", "--lora_rank")
        self.find_sources()
        self.fetch_if_missing()
        self.preparing = True
        super().prepare()
        self.preparing = False

    def fetch_if_missing(self) -> None:
        for local_files_only in (True, False):  # without internet, asking the Hub for news takes minutes
            try:
                return self.fetch(local_files_only)
            except (OSError, ValueError) as error:
                problem = str(error).splitlines()[0]
        raise InputError(
            f"cannot load --model={self.model}: {problem} If this node has no internet, run the same flags "
            "with --dry_run on a login node first."
        )

    def fetch(self, local_files_only: bool) -> None:
        config = AutoConfig.from_pretrained(self.model, local_files_only=local_files_only)
        if self.seq_len > (limit := getattr(config, "max_position_embeddings", self.seq_len)):
            raise InputError(f"--seq_len={self.seq_len} is more than the {limit} that {self.model} takes")
        if not AutoTokenizer.from_pretrained(self.model, local_files_only=local_files_only).encode("a"):
            raise OSError("it has no tokenizer.")  # without its files, transformers makes an empty one
        if not pretrained.weight_files(self.model, local_files_only):
            AutoModelForCausalLM.from_pretrained(self.model, local_files_only=local_files_only)

    def tokenizer(self) -> Any:
        tokenizer = AutoTokenizer.from_pretrained(self.model, local_files_only=True)
        tokenizer.chat_template = tokenizer.chat_template or chat.PLAIN_TEMPLATE
        return tokenizer

    def samples_in_files(self, files: list[Path], name: str, hold_out: bool) -> tuple[Any, Any]:
        tokenizer = self.tokenizer()
        vocabulary = zlib.crc32(
            repr([sorted(tokenizer.get_vocab().items()), tokenizer.chat_template]).encode()
        )
        recipe = f"samples {self.model} {vocabulary} {self.text_field} {self.seq_len}"
        recipe += f" {self.chat}"
        path = cache.cached(files, recipe, functools.partial(self.write_samples, files, tokenizer))
        counts = packing.read_counts(path)
        report = f"Of {counts.chats:,} chats, {counts.cut:,} were cut to --seq_len={self.seq_len}, and "
        report += f"{counts.dropped:,} were dropped since no token of an answer fits."
        if counts.samples < 1 + hold_out:
            raise InputError(
                f"--data: {name} is {'too short' if counts.samples or counts.chats else 'empty'}: training "
                f"and validation each need a sample. {report if counts.chats else ''}"
            )
        pack = bool(counts.chats) if self.pack is None else self.pack
        split = counts.samples * 9 // 10 if hold_out else counts.samples
        if self.preparing:
            self.mention_unused_chats(files)
        parts = range(split), range(split, counts.samples)
        first, last = (packing.Samples(path, part, self.seq_len if pack else None) for part in parts)
        if self.preparing and pack:
            self.check_packing()
            report += f" {counts.samples:,} samples are packed into {len(first) + len(last):,} rows."
        if self.preparing and counts.chats:
            print(f"{files[0].name}{' and others' if len(files) > 1 else ''}: {report}", flush=True)
        return first, last

    def write_samples(self, files: list[Path], tokenizer: Any, path: Path) -> None:
        out, column = packing.Writer(path, self.seq_len), self.text_field or "text"
        end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        tables = rows.tabular(files, column)
        for file in files:
            if sources.kind(file) == "tokens":
                raise InputError(f"{file} has tokens, which the gpt task takes. The hf task takes text.")
            if file not in tables:
                for text, whole in rows.text_pieces(rows.lines(file)):
                    out.add_text(tokenizing.encode(tokenizer, text) + (end if whole else []))
            else:
                for row in rows.read(file):
                    if found := chat.conversation(row, column, self.chat):
                        out.add_chat(*chat.encode(tokenizer, row, *found))
                    elif text := row.text(column):
                        out.add_text(tokenizing.encode(tokenizer, text) + end)
        out.close()

    def mention_unused_chats(self, files: list[Path]) -> None:
        if self.text_field != "text" or self.chat:
            return
        for file in sorted(rows.tabular(files, "text"))[:1]:
            row = next(rows.read(file), None)
            if row and isinstance(row.columns.get("text"), str) and row.columns.keys() & chat.COLUMNS:
                print(f"{file.name}: training on `text`. For the chat in its other columns, pass --chat.")

    def check_packing(self) -> None:
        def check(path: Path) -> None:
            if not pretrained.isolates_packed_samples(config):
                raise InputError(f"{self.model} would let packed samples see each other. Pass --pack=false.")
            path.touch()

        config = AutoConfig.from_pretrained(self.model, local_files_only=True)
        cache.cached([], f"packs {transformers.__version__} {config}", check)

    def collate(self, samples: list[Any]) -> dict[str, Tensor]:
        batch = packing.collate(samples)
        if self.unchanged:  # found here, since finding them on the GPU would make every step wait for it
            batch["trained"] = packing.trained_places(batch["labels"])
        return batch

    def tokens(self, batch: dict[str, Tensor]) -> int:
        return int((batch["labels"][:, 1:] != packing.IGNORED).sum())

    def build_model(self) -> nn.Module:
        model, self.places = None, None
        if torch.get_default_device().type == "meta":  # initialize() will load it in parts
            model = pretrained.without_weights(AutoConfig.from_pretrained(self.model, local_files_only=True))
            self.places = pretrained.locate(model, pretrained.weight_files(self.model))
        with torch.device("cpu"):
            if not self.places:
                model = AutoModelForCausalLM.from_pretrained(
                    self.model, dtype=torch.float32, local_files_only=True
                )
            assert model
            if not (rank := self.lora_rank):
                return model
            peft, alpha = need("peft", "--lora_rank"), self.lora_alpha or 2 * rank
            config = peft.LoraConfig("CAUSAL_LM", r=rank, lora_alpha=alpha, target_modules="all-linear")
            with warnings.catch_warnings(action="ignore"):  # that it has adapted to GPT-2's transposed layers
                return peft.get_peft_model(model, config)

    def initialize(self, name: str, module: nn.Module) -> None:
        if isinstance(module, nn.Linear) and ".lora_A." in name:
            module.reset_parameters()
        elif isinstance(module, nn.Linear) and ".lora_B." in name:
            nn.init.zeros_(module.weight)  # so that training starts from the pretrained model
        elif self.places:
            pretrained.load(
                name.removeprefix("base_model.model.").removesuffix(".base_layer"), module, self.places
            )

    def loss(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        inputs = {name: values for name, values in batch.items() if name not in ("labels", "trained")}
        if "trained" in batch and model.config.model_type in PLAIN_LOSS:
            if chunked_loss.can_chunk(output := model.get_output_embeddings(), batch["labels"].device):
                targets = batch["labels"].flatten().index_select(0, batch["trained"] + 1)
                # The prompts and the padding never reach the output layer.
                return chunked_loss.chunked_loss(
                    output, lambda: model(**inputs, use_cache=False).logits, targets, batch["trained"]
                )
        return model(**inputs, labels=batch["labels"], use_cache=False).loss

    def tensor_plan(self, model: Any) -> dict[str, Any]:
        return parallel.plan(model)

    def tensor_divisors(self, model: Any) -> dict[str, int]:
        names = ("num_attention_heads", "num_key_value_heads")
        return {name: size for name in names if (size := getattr(model.config, name, None))}

    def export(self, weights: dict[str, Tensor], path: Path) -> Path:
        if path.suffix == ".safetensors":
            return super().export(weights, path)
        self.fetch_if_missing()
        model = self.build_model()
        model.load_state_dict(weights)
        return self.export_model(model, path)

    def export_model(self, model: Any, path: Path) -> Path:
        model.save_pretrained(path)
        self.tokenizer().save_pretrained(path)
        return path
