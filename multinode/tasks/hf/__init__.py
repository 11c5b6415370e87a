"""The hf task: fine-tune a Hugging Face causal language model on text or on chats, whole or with LoRA."""

import contextlib
import copy
import functools
import os
import zlib
from pathlib import Path
from typing import Any, BinaryIO

from multinode import packages

packages.require("--task=hf", "transformers")

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from multinode.errors import InputError
from multinode.formats import cache, rows, sources, tokenizing
from multinode.formats.tally import Tally, read_tally
from multinode.packages import need
from multinode.tasks import Task, chunked_loss, flag
from multinode.tasks.adapters import has_adapters
from multinode.tasks.hf import attention, chat, lora, packing, parallel, pretrained, samples
from multinode.tasks.hf.pretrained import Base
from multinode.tasks.hf.template import PLAIN, Template
from multinode.tasks.hooks import ExactMetrics, TensorParallel
from multinode.tasks.loading import overridden
from multinode.tasks.text import TextTask

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()  # every rank would draw its own
transformers.AttentionInterface.register("sdpa", attention.sdpa)

# These models' loss is the plain cross-entropy of the output layer, so we can compute it in chunks.
PLAIN_LOSS = ("gpt2", "llama", "mistral", "phi3", "qwen2", "qwen3")


class HFTask(TextTask, TensorParallel):
    model: str = flag("distilbert/distilgpt2", "a name on the Hugging Face Hub, or a folder")
    seq_len: int = flag(
        256, "tokens in a row; longer text makes more rows, and a longer chat is cut", at_least=2
    )
    text_field: str | None = flag(
        None, "the column to train on, which may hold text or messages; by default a row's columns tell"
    )
    chat: bool | None = flag(None, "for rows that have both: train on the chat, and not on `text`")
    pack: bool | None = flag(
        None, "fill each row with several samples; by default for chats, and not for text"
    )
    lora_rank: int = flag(0, "train only LoRA adapters of this rank, on every linear layer", at_least=0)
    lora_alpha: float | None = flag(
        None, "the adapters are scaled by alpha / rank; by default 2 x rank", above=0
    )
    lora_output: bool | None = flag(
        None,
        "an adapter on the output layer too; by default for chats, if the base never saw their closing token",
    )
    own_output: bool = flag(
        True, "keep an output layer that the model's files hold although its config ties it"
    )

    pretrained = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Our initialize() can load only our own model, so a subclass's model is built with its weights.
        if "build_model" in vars(cls) and "initialize" not in vars(cls):
            cls.initialize = Task.initialize  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        super().__post_init__()
        # A subclass may pass the whole batch to its model, or do more with the logits.
        changed = any(overridden(self, name) for name in ("build_model", "collate", "loss", "metrics"))
        self.unchanged = not changed and not isinstance(self, ExactMetrics)
        if os.path.isdir(folder := os.path.expanduser(self.model)):
            self.model = os.path.abspath(folder)  # so that the run resumes from anywhere
        for name in ("lora_alpha", "lora_output"):
            if getattr(self, name) and not self.lora_rank:
                raise InputError(f"--{name} applies only with --lora_rank")
        if self.chat and self.text_field not in (None, "text"):
            raise InputError("--chat and --text_field both say what to train on. Leave one of them out.")

    def prepare(self) -> None:
        """Download and tokenize. After this, no rank needs the network."""
        if self.lora_rank:
            need("peft", "--lora_rank")
        self.find_sources()
        self.fetch_if_missing()
        super().prepare()

    def fetch_if_missing(self) -> None:
        # The cache comes first, since without internet a request to the Hub takes minutes to fail.
        for local_files_only in (True, False):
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
        if not local_files_only:
            with contextlib.suppress(OSError):  # not every model has one
                GenerationConfig.from_pretrained(self.model)

    @functools.cached_property
    def base_config(self) -> Any:
        return AutoConfig.from_pretrained(self.model, local_files_only=True)

    def tokenizer(self) -> Any:
        tokenizer = AutoTokenizer.from_pretrained(self.model, local_files_only=True)
        if not tokenizer.chat_template:
            tokenizer.chat_template = ("{{ bos_token }}" if tokenizing.added_first(tokenizer) else "") + PLAIN
        return tokenizer

    @functools.cached_property
    def probed_template(self) -> Template:
        tokenizer = self.tokenizer()
        known = pretrained.generation_config(self.model, self.base_config).eos_token_id
        ids = [tokenizer.eos_token_id, *(known if isinstance(known, list) else [known])]
        # A config's default eos_token_id may be an ordinary token, so only added tokens count.
        return Template(tokenizer, [id for id in ids if id in tokenizer.added_tokens_decoder])

    def row_reading(self) -> rows.Reading:
        reading = super().row_reading()
        return reading._replace(names=tuple(dict.fromkeys([*reading.names, *chat.COLUMNS])))

    @functools.cached_property
    def tokenizer_checksum(self) -> int:
        tokenizer = self.probed_template.tokenizer
        about = sorted(tokenizer.get_vocab().items()), tokenizer.chat_template, tokenizer.special_tokens_map
        return zlib.crc32(repr([*about, tokenizer.encode("A b"), self.probed_template.stop_ids()]).encode())

    def cache_key(self) -> str:
        return repr(
            [
                self.model,
                self.tokenizer_checksum,
                self.row_reading(),
                self.text_field,
                self.chat,
                self.seq_len,
            ]
        )

    def write_copy(self, files: list[Path], out: BinaryIO) -> Tally:
        prefer_chat = False if self.text_field and self.chat is None else self.chat
        return samples.Converter(
            self.probed_template, self.row_reading(), prefer_chat, self.seq_len, out
        ).convert(files)

    def samples_in_files(self, files: list[Path], name: str, hold_out: bool) -> tuple[Any, Any]:
        tally = read_tally(path := self.cached_copy(files))[0]
        if (count := tally.counts["samples"]) < 1 + hold_out:
            raise InputError(
                f"--data: {name} is {'too short' if count or tally.rows else 'empty'}: training and "
                f"validation each need a sample, and it has {count}."
            )
        if not overridden(self, "build_model"):  # a subclass may have enlarged the embeddings
            self.check_vocabulary(tally, self.base_config.get_text_config().vocab_size)
        if self.packs(tally):
            self.check_packing()
        split, size = count * 9 // 10 if hold_out else count, self.seq_len if self.packs(tally) else None
        return packing.Samples(path, range(split), size), packing.Samples(path, range(split, count), size)

    def packs(self, tally: Tally) -> bool:
        return "chats" in tally.counts if self.pack is None else self.pack

    def check_vocabulary(self, tally: Tally, size: int) -> None:
        if (largest := tally.counts["largest"]) >= size:
            token = self.probed_template.tokenizer.convert_ids_to_tokens(largest)
            raise InputError(
                f"the data has the token {token}, number {largest}, and {self.model} has embeddings for only "
                f"{size} tokens. Call model.resize_token_embeddings(len(tokenizer)) and save the model again."
            )

    def check_packing(self) -> None:
        def check(path: Path) -> None:
            if not pretrained.isolates_packed_samples(self.base_config):
                raise InputError(f"{self.model} would let packed samples see each other. Pass --pack=false.")

        with torch.random.fork_rng([]):  # only one rank builds this model, so its RNG must not advance
            cache.cached([], f"packs {transformers.__version__} {self.base_config}", check)

    def describe(self, model: Any, dry_run: bool) -> list[str]:
        lines, examples = super().describe(model, dry_run), dict[str, str]()
        for path, name in self.cached_copies().items():
            tally = read_tally(path)[0]
            if config := getattr(model, "config", None):  # a subclass may have built any model
                self.check_vocabulary(tally, config.get_text_config().vocab_size)
            lines += [f"{name}: {line}" for line in samples.describe(tally, self.seq_len)]
            if self.packs(tally):
                lines[-1] += f" The samples are packed into rows of {self.seq_len} tokens."
            stored = packing.Samples(path, range(tally.counts["samples"]), None)
            for kind, (number, place) in tally.examples.items():
                if kind not in examples and len(examples) < (12 if dry_run else 1):
                    text = samples.marked(
                        self.probed_template.tokenizer, stored[number][0], 1000 if dry_run else 300
                    )
                    examples[kind] = f"  {place} ({kind}): {text}"
        if examples:
            lines += ["The loss covers the tokens between these brackets:", *examples.values()]
        if self.balances_experts:
            lines.append(
                "The training loss includes the term that balances the experts, and val_loss does not. That "
                "term is over each batch, so the curve depends on --batch_size and on the number of ranks."
            )
        elif hasattr(self.base_config.get_text_config(), "output_router_logits"):
            lines.append(
                'No term of the loss balances the experts. For one, set "output_router_logits" to true in '
                "the model's config.json."
            )
        return lines + (lora.describe(model) if has_adapters(model) else [])

    def reads_differently(self, stored: dict[str, Any]) -> str | None:
        if reason := super().reads_differently(stored):
            return reason
        if self.has_chats():
            if self.probed_template.tokenizer.chat_template == "{{ bos_token }}" + PLAIN:
                return "chats now begin with the tokenizer's first token, as text does"
            if not self.probed_template.is_simple():
                return "under this chat template, the loss now covers each answer up to its closing token"
        return None

    def always_was(self, sentence: str) -> bool:
        kept = samples.NO_ANSWER_FITS, samples.UNREAD_KEY, chat.GREETING
        return sentence.startswith(kept) or super().always_was(sentence)

    def differs_from_format_1(self) -> str | None:
        """Runs of format 1 could also read JSON Lines, if each row had a text."""
        source, *others = sources.resolve(self.data)
        tallies = [read_tally(path)[0] for path in self.cached_copies()]
        if any("chats" in tally.counts or tally.notes for tally in tallies):
            return "the run took each row's text as it was"
        known = all(file.suffix.lower() in (".jsonl", ".ndjson", ".json", ".txt") for file in source.train)
        if known and not (others or source.val or source.left_out or self.val_data):
            return None
        return super().differs_from_format_1()

    @property
    def balances_experts(self) -> bool:
        return bool(getattr(self.base_config.get_text_config(), "output_router_logits", False))

    def collate(self, samples: list[Any]) -> dict[str, Tensor]:
        # The experts' load-balancing loss would count padding, so such a model gets no extra padding.
        batch = packing.collate(samples, 0 if self.balances_experts else self.seq_len)
        if self.unchanged:  # on the GPU, finding these positions would make the CPU wait in every step
            batch["trained"] = packing.trained_places(batch["labels"])
        return batch

    def tokens(self, batch: dict[str, Tensor]) -> int:
        return int((batch["labels"][:, 1:] != packing.IGNORED).sum())

    @functools.cached_property
    def base_files(self) -> Base:
        return pretrained.inspect(self.model, self.base_config, self.own_output)

    def build_model(self) -> nn.Module:
        in_parts = torch.get_default_device().type == "meta"
        with torch.device("cpu"):
            if in_parts and self.base_files.places:  # initialize() will load it
                model = pretrained.without_weights(copy.deepcopy(self.base_files.config))
            else:
                model = AutoModelForCausalLM.from_pretrained(
                    self.model,
                    config=copy.deepcopy(self.base_files.config),
                    dtype=torch.float32,
                    local_files_only=True,
                )
            if not self.lora_rank:
                return model
            if self.lora_output is None:  # the choice goes into flags.json, since an export has no data
                self.lora_output = self.has_chats() and self.never_saw_closing_token(model)
            alpha = self.lora_alpha or 2 * self.lora_rank
            return lora.add_adapters(model, self.lora_rank, alpha, self.lora_output)

    def has_chats(self) -> bool:
        return any("chats" in read_tally(path)[0].counts for path in self.cached_copies())

    def never_saw_closing_token(self, model: Any) -> bool:
        output = model.get_output_embeddings().weight
        if output.is_meta:
            inputs, own = pretrained.embeddings(model, pretrained.weight_files(self.model))
            output = inputs if own is None else own
        closing = self.probed_template.answer_ending.token
        token = self.probed_template.tokenizer.convert_tokens_to_ids(closing)
        # A model that is set up to stop at this token has more likely been trained on it.
        least = 0.125 if closing in self.probed_template.stops else 0.5
        return token is not None and token < len(output) and lora.nearest_token(output, token) < least

    def initialize(self, name: str, module: nn.Module) -> None:
        if isinstance(module, nn.Linear) and ".lora_A." in name:
            module.reset_parameters()
        elif isinstance(module, nn.Linear) and ".lora_B." in name:
            nn.init.zeros_(module.weight)  # so that training starts from the pretrained model
        elif self.base_files.places:
            own_name = name.removeprefix("base_model.model.").replace(".base_layer", "")
            pretrained.load(own_name, module, self.base_files.places)

    def loss(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        inputs: dict[str, Any] = {name: batch[name] for name in batch if name not in ("labels", "trained")}
        if self.balances_experts:
            inputs["output_router_logits"] = model.training
        output = model.get_output_embeddings() if "trained" in batch else None
        if (
            output
            and model.config.model_type in PLAIN_LOSS
            and chunked_loss.can_chunk(output, batch["labels"].device)
        ):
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
        generation = pretrained.generation_config(self.model, self.base_config)
        known, stops = generation.eos_token_id, self.probed_template.stop_ids()
        generation.eos_token_id = stops or known
        if has_adapters(model) and not set(stops) <= set(known if isinstance(known, list) else [known]):
            print(
                f"peft stops where the base model does. Pass eos_token_id={stops} to generate(), or export "
                "with --merge."
            )
        # peft would save the embeddings too if the output layer has an adapter, but they never change.
        ours = has_adapters(model) and not overridden(self, "build_model")
        model.save_pretrained(path, **({"save_embedding_layers": False} if ours else {}))
        generation.to_json_file(path / "generation_config.json")
        self.probed_template.tokenizer.save_pretrained(path)
        return path
