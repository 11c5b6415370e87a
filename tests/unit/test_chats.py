"""What the hf task trains on, for each layout of a row and each habit of a chat template."""

import itertools
import json

import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from chats import TEMPLATES, answer, random_model, save, save_model, save_tokenizer, user

from multinode import InputError
from multinode.tasks.hf import HFTask

CALL = {"type": "function", "function": {"name": "heat", "arguments": {"in": "Oslo"}}}
TOOL = {"type": "function", "function": {"name": "heat"}}
CALLED = '[heat {"in": "Oslo"}]'
RESULT = {"role": "tool", "content": "9"}
WITH_CALL = {"messages": [user("Q"), answer("", tool_calls=[CALL]), RESULT, answer("A")], "tools": [TOOL]}
SIMPLE = {"messages": [user("Q"), answer("A")]}
BEFORE = {"legacy_data": False}  # of a run that has no record of its data


@pytest.fixture
def task(tmp_path):
    def task(rows, template="chatml", **flags):
        folder = tmp_path / str(template)
        model = folder if folder.exists() else save_model(folder, TEMPLATES.get(template))
        data = save(tmp_path / "a.jsonl", rows) if isinstance(rows, list) else rows
        made = HFTask(model=str(model), data=data, val_data=data, **{"pack": False, "seq_len": 512} | flags)
        made.prepare()
        return made

    return task


def marked(task):
    """Each training sample, with brackets around what has a label."""
    tokenizer, found = task.tokenizer(), []
    for row in task.datasets()[0]:
        batch = task.collate([row])
        tokens = zip(batch["input_ids"][0, : len(row[0])].tolist(), batch["labels"][0].tolist(), strict=False)
        text = ""
        for trained, group in itertools.groupby(tokens, lambda token: token[1] >= 0):
            part = tokenizer.decode([id for id, _ in group])
            text += f"⟦{part}⟧" if trained else part
        found.append(text)
    return found


def trained(task):
    return [[part.partition("⟧")[0] for part in text.split("⟦")[1:]] for text in marked(task)]


def plan(task, dry_run=False):
    return "\n".join(task.describe(random_model(), dry_run))


@pytest.mark.parametrize(
    "template, expected",
    [
        ("chatml", [[f"{CALLED}<end>", "A<end>"]]),
        ("no prompt", [[f"{CALLED}<end>", "A<end>"]]),
        ("eos at the end", [[f"{CALLED}<end>", "A<end>"]]),
        ("text arguments", [[f"{CALLED}<end>", "A<end>"]]),
        ("last turn thinks", [[f"{CALLED}<end>", "<think></think>A<end>"]]),
        ("prompt thinks", [[f"{CALLED}<end>", "</think>A<end>"]]),
        ("next role ends", [[f"{CALLED}<result>", "A<user>"]]),
        ("three endings", [[f"{CALLED}<call>", "A<done>"]]),
        ("no special tokens", [["A</s>"], [f"{CALLED}</s>"]]),
        ("marks answers", [[f"Well, {CALLED}<end>", "Well, A<end>"]]),
    ],
)
def test_the_loss_covers_each_answer_with_its_calls_and_its_closing_token(task, template, expected):
    made = task([WITH_CALL], template)
    assert trained(made) == expected
    stops = made.tokenizer().convert_ids_to_tokens(made.probed_template.stop_ids())
    assert all(text.endswith(tuple(stops)) for sample in expected for text in sample)


def test_an_answer_that_the_template_rewrites_later_gets_a_sample_of_its_own(task):
    turns = [user("Q"), answer("A", reasoning_content="R"), user("Q2"), answer("B", reasoning_content="S")]
    assert trained(task([{"messages": turns}], "last turn thinks")) == [
        ["<think>S</think>B<end>"],
        ["<think>R</think>A<end>"],
    ]
    two = {"messages": [user("Q"), answer("A"), user("Q2"), answer("B")]}
    assert trained(task([two], "three endings")) == [["B<done>"], ["A<done>"]]


@pytest.mark.parametrize("key", ["thinking", "content"])
def test_a_call_whose_reasoning_the_final_answer_removes_gets_a_sample_of_its_own(task, key):
    turns = [user("Q"), answer("", tool_calls=[CALL]) | {key: "Why"}, RESULT, answer("A")]
    call, final = marked(task([{"messages": turns}], "calls think until the answer"))
    assert call.endswith(f"⟦Why{CALLED}<end>⟧") and final.endswith("⟦A<end>⟧") and "Why" not in final


def test_the_tokens_do_not_depend_on_the_day(task):
    assert marked(task([SIMPLE], "dated"))[0].startswith("26 Jul 2024<start>")


@pytest.mark.parametrize(
    "template, row, part",
    [
        ("no tools", {"messages": WITH_CALL["messages"]}, "a tool call"),
        (None, {"messages": WITH_CALL["messages"]}, "a tool call"),
        ("no tools", SIMPLE | {"tools": [TOOL]}, "the tools"),
        ("no system", SIMPLE | {"system": "A"}, 'a message of the role "system"'),
        ("chatml", {"messages": [user("Q"), answer("A", reasoning_content="A")]}, "the reasoning"),
    ],
)
def test_a_template_that_drops_a_part_of_one_row_is_refused(task, template, row, part):
    with pytest.raises(InputError, match=f"a.jsonl:21: .*template drops {part}"):
        task([SIMPLE] * 20 + [row], template)
    assert "20 of 21 rows are used" in plan(task([SIMPLE] * 20 + [row], template, max_skipped=0.1))


def turn(role, text):
    return f"<start>{role}\n{text}<end>\n"


Q, A = turn("user", "Q"), "<start>assistant\n⟦A<end>⟧\n"
SYSTEM, EARLIER = turn("system", "S"), turn("user", "P") + turn("assistant", "O")
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
OPENAI_CALL = {"type": "function", "function": {"name": "heat", "arguments": '{"in": "Oslo"}'}}
TOOLS_AND_CALL = turn("tools", json.dumps([TOOL])) + Q + A.replace("A", CALLED)
LAYOUTS = [
    (SIMPLE | {"system": "S"}, SYSTEM + Q + A),
    ({"conversations": SHAREGPT, "system": "S"}, SYSTEM + Q + A),
    ({"prompt": "Q", "completion": "A", "system": "S"}, SYSTEM + Q + A),
    ({"messages": [user("P"), answer("O", weight=0), user("Q"), answer("A", weight=1)]}, EARLIER + Q + A),
    ({"instruction": "Q", "output": "A", "history": [["P", "O"]]}, EARLIER + Q + A),
    ({"instruction": "Q", "context": "C", "response": "A"}, turn("user", "Q\n\nC") + A),
    ({"Instruction": "Q", "Output": 0}, Q + A.replace("A", "0")),
    (SIMPLE | {"text": ""}, Q + A),
    ({"messages": [{"role": "User", "content": "Q"}, {"role": "Assistant", "content": "A"}]}, Q + A),
    ({"messages": [user("<s>Q"), answer("A<end>")]}, Q + A),
    (
        {
            "messages": [user("Q"), {"role": "assistant", "tool_calls": [OPENAI_CALL]}],
            "tools": json.dumps([TOOL]),
        },
        TOOLS_AND_CALL,
    ),
    (
        {"conversations": [SHAREGPT[0], {"from": "function_call", "value": json.dumps(CALL["function"])}]},
        Q + A.replace("A", CALLED),
    ),
    ({"instruction": "Q", "output": "A"} | dict.fromkeys(["input", "system", "text"], float("nan")), Q + A),
    ({"prompt": json.dumps([user("Q")]), "completion": json.dumps([answer("A")])}, Q + A),
    ({"prompt": "Q", "completion": '[{"role": "cook"}]'}, Q + A.replace("A", '[{"role": "cook"}]')),
    ({"text": "<s>Hi</s>"}, "<s>⟦Hi</s>⟧"),
    ({"text": "Hi"}, "<s>⟦Hi</s>⟧"),
]


def test_every_layout_of_a_row(task):
    rows, expected = zip(*LAYOUTS, strict=True)
    assert marked(task(list(rows))) == list(expected)


def test_parquet_adds_no_null_arguments_to_a_call(task, tmp_path):
    other = {"type": "function", "function": {"name": "heat", "arguments": {"at": "noon"}}}
    rows = [{"messages": [user("Q"), answer("", tool_calls=[call])]} for call in (CALL, other)]
    pa.parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert trained(task(tmp_path / "a.parquet")) == [[f"{CALLED}<end>"], ['[heat {"at": "noon"}]<end>']]


def test_a_model_without_a_template_begins_a_chat_as_it_does_a_text(task):
    assert marked(task([SIMPLE], None)) == ["<s>User:\nQ\n\nAssistant:\n⟦A</s>⟧"]


def test_a_row_with_a_text_and_a_chat_needs_a_flag(task):
    rows = [SIMPLE | {"text": "Title"}]
    with pytest.raises(InputError, match="a.jsonl:1: .*--chat .*--text_field=text"):
        task(rows)
    assert trained(task(rows, chat=True)) == [["A<end>"]]
    assert trained(task(rows, text_field="text")) == trained(task(rows, chat=False)) == [["Title</s>"]]


def test_unusable_rows_are_counted_and_many_stop_the_job(task):
    bad = [{"text": None}, {"messages": [user("Q")]}, {"prompt": "Q", "completion": ""}]
    made = task([SIMPLE | {"id": 1}] * 17 + bad)
    assert len(made.datasets()[0]) == 17
    for words in ("17 of 20 rows are used", '"text" is null: 1, at a.jsonl:18', '"completion" is empty: 1'):
        assert words in plan(made)
    assert '"id" in 17 rows' in plan(made) and "no answer to train on" in plan(made)
    with pytest.raises(InputError, match="a.jsonl:18: .* 9 of this file's 26 rows .*--max_skipped=0.35"):
        task([SIMPLE] * 17 + bad * 3)
    with pytest.raises(InputError, match="no token of an answer fits in --seq_len"):
        task([SIMPLE] * 9, seq_len=8)


def test_the_plan_marks_one_sample_and_a_dry_run_one_of_each_kind(task):
    made = task([SIMPLE, SIMPLE, WITH_CALL, {"text": "Hi"}])
    assert plan(made).count("⟦") == 1 and (Q + A).replace("\n", "\\n") in plan(made)
    assert all(part in plan(made, True) for part in ("a.jsonl:1", f"⟦{CALLED}<end>⟧", "<s>⟦Hi</s>⟧"))
    assert "a.jsonl:2" not in plan(made, True)
    assert "have 23 tokens, of which 8.7% are trained" in plan(task([SIMPLE]))


def test_a_token_without_an_embedding_is_refused(task, tmp_path):
    tokenizer = save_tokenizer(save_model(tmp_path / "chatml"))
    tokenizer.add_tokens([f"<new{number}>" for number in range(8)])
    tokenizer.save_pretrained(tmp_path / "chatml")
    task([{"text": "<new6>"}])
    with pytest.raises(InputError, match="<new7>, number 272, .* only 272 tokens"):
        task([{"text": "<new7>"}])


@pytest.mark.parametrize("seq_len, widths", [(512, [128, 128, 256]), (200, [128, 128, 200])])
def test_batches_have_few_widths(task, seq_len, widths):
    made = task([{"text": "a" * length} for length in (5, 126, 127)], seq_len=seq_len)
    assert [made.collate([row])["input_ids"].size(1) for row in made.datasets()[0]] == widths


def test_an_earlier_run_is_told_if_its_rows_now_read_differently(task):
    assert not task([SIMPLE, {"text": "Hi"}, {"text": ""}], "no system").reads_differently(BEFORE)
    assert "closing token" in task([SIMPLE]).reads_differently(BEFORE)
    assert "first token" in task([SIMPLE], None).reads_differently(BEFORE)
    for row, _ in (LAYOUTS[3], LAYOUTS[4], LAYOUTS[7], LAYOUTS[-2]):
        assert "a.jsonl:2" in task([SIMPLE, row], "no system").reads_differently(BEFORE)


@pytest.mark.parametrize("dtype, heads", [(torch.float32, 4), (torch.bfloat16, 2)])
def test_only_bf16_gives_shared_heads_to_the_attention_kernel(monkeypatch, dtype, heads):
    model, ids, seen = random_model().to(dtype), torch.arange(9)[None], []
    attend = torch.nn.functional.scaled_dot_product_attention

    def watched(query, key, *more, **options):
        seen.append(key.size(1))
        return attend(query, key, *more, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    logits = model(ids).logits
    model.set_attn_implementation("eager")
    assert seen == [heads] * 2
    assert dtype == torch.bfloat16 or torch.allclose(logits, model(ids).logits, atol=1e-5)


def test_a_model_with_shared_heads_generates_what_eager_attention_does():
    """The fault that this guards against shows only under transformers 4."""
    model, ids = random_model().eval(), torch.arange(9)[None]

    def generate():
        options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(ids, do_sample=False, **options).logits)

    logits = generate()
    model.set_attn_implementation("eager")
    assert torch.allclose(logits, generate(), atol=1e-5)
