"""A tiny decoder, sound and with planted faults."""

import json
import math
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16

import leantensor as lt
from tests.language import tiny
from tests.repairer.models import by_onnxruntime

TEXT = "The keeper climbed the stairs each evening,\nand wound the clockwork that turned the "
TEXT += "great lens."
OTHER_TEXT = "Bread needs only flour, water, salt and time; a slow rise gives it more flavour."
LATE = "[late] late = Greater(before, {})  [positions] positions = Where(late, {}, position_ids)"
POSITIONS = "[positions] positions = Identity(position_ids)"
# Each has its edits, the nodes that may be named, and the first position that goes wrong.
FAULTS = {
    "keys joined in the wrong order": (("(past_1_key, k1)", "(k1, past_1_key)"), {"join_keys1"}, 1),
    "another layer's values": (("(past_1_value,", "(past_0_value,"), {"join_values1"}, 1),
    "keys stored before they are turned": (
        (
            "[join_keys0] present_0_key = Concat<axis=2>(past_0_key, k0)",
            "[join_keys0] all0 = Concat<axis=2>(past_0_key, k0)  "
            "[late] late = Greater(before, zero)  [pick] new0 = Where(late, k0_h, k0)  "
            "[store] present_0_key = Concat<axis=2>(past_0_key, new0)",
            "(present_0_key)",
            "(all0)",
        ),
        {"pick"},
        2,
    ),
    "positions that restart in each call": (
        (POSITIONS, "[count] count = Range(zero, new, step)  "
         "[positions] positions = Unsqueeze(count, first)",
         "[embed]", "[first] first = Constant<value_ints=[0]>()  [embed]"),
        {"count"},
        1,
    ),
    "positions that stop at twenty": (
        (POSITIONS, LATE.format("twenty", "twenty")), {"positions"}, 21,
    ),
    "positions that go wrong only late in a text": (
        (POSITIONS, LATE.format("seventy", "seventy")), {"positions"}, 71,
    ),
    "a mask that forgets the cache in a chunk": (
        ("[causal] causal = LessOrEqual(columns, row)",
         "[many] many = Greater(new, step)  [back] back = Sub(row, before)  "
         "[limit] limit = Where(many, back, row)  [causal] causal = LessOrEqual(columns, limit)"),
        {"back", "limit"},
        31,
    ),
    "a mask that lets padding in": (("And(causal, keys)", "Identity(causal)"), {"softmax0"}, 0),
    "a window that applies only with a cache": (
        ("[allowed] allowed = And(causal, keys)",
         "[oldest] oldest = Sub(before, twenty)  "
         "[recent] recent = GreaterOrEqual(columns, oldest)  "
         "[window] window = And(causal, recent)  [allowed] allowed = And(window, keys)"),
        {"recent"},
        21,
    ),
    "a cache that is wiped at one length": (
        ("[join_values1] present_1_value = Concat<axis=2>(past_1_value,",
         "[full] full = Equal(before, twenty)  [wipe] kept = Where(full, nothing, past_1_value)  "
         "[join_values1] present_1_value = Concat<axis=2>(kept,"),
        {"wipe", "join_values1"},
        20,
    ),
    "no causal mask": (("And(causal, keys)", "Identity(keys)"), {"softmax0"}, 0),
}  # fmt: skip


def audit(model, original, *, alone=False, **options):
    options = options if options.keys() & {"prompts", "text"} else {"text": TEXT, **options}
    return lt.audit(model, **{"processor" if alone else "original": original.folder}, **options)


def plain_figures(model, original, tokens, start=0):
    """KL, agreement and both perplexities, by ONNX Runtime and PyTorch alone."""
    ids = np.array([tokens])
    feeds = {x.name: np.zeros((1, 2, 0, 16), np.float32) for x in tiny.decoder().graph.input}
    feeds |= {
        "input_ids": ids,
        "attention_mask": ids * 0 + 1,
        "position_ids": np.arange(ids.size)[None],
    }
    ours = torch.tensor(by_onnxruntime(model, feeds)[0][0]).double().log_softmax(-1)[start:]
    theirs = original.model(torch.tensor(ids)).logits[0].detach().double().log_softmax(-1)[start:]
    targets = torch.tensor(tokens[start + 1 :])
    perplexities = (
        torch.nn.functional.nll_loss(x[:-1], targets).exp().item() for x in (ours, theirs)
    )
    kls = (theirs.exp() * (theirs - ours)).sum(-1)
    return kls, (ours.argmax(-1) == theirs.argmax(-1)).double().mean().item(), *perplexities


def test_a_sound_model_is_clean_and_writes_what_the_original_does(original):
    report = audit(tiny.decoder(), original, prompts=["Why?", "And then?"], steps=9, max_kl=1e-9)
    assert (report.verdict, report.ok, report.unchecked) == ("clean", True, [])
    given = original.tokenizer("<s>Q: Why? A:", return_tensors="pt")
    written = original.model.generate(**given, max_new_tokens=9, do_sample=False)[0, -9:]
    found = report.language
    assert found.text == found.original_text == original.tokenizer.decode(written)
    assert (found.tokens, found.agreement, found.parts_at) == (18, 1, None)
    assert found.ways == ["one by one", "in chunks", "in a left-padded batch"]
    assert json.loads(report.to_json())["language"]["perplexity"] == found.perplexity


def test_the_search_finds_a_fault_past_the_prompt_and_its_text_replays_it(original, tmp_path):
    model = tiny.decoder(*FAULTS["positions that stop at twenty"][0])
    report = audit(model, original, text="The keeper.", explore=8).save_inputs(tmp_path)
    assert [(x.nodes, bool(x.found_on)) for x in report.culprits] == [(["positions"], True)]
    assert audit(model, original, text=Path(report.exploration.failing[0].file)).culprits


def test_the_figures_are_those_of_a_plain_loop(original):
    model = tiny.four_bit(tiny.decoder())
    kls, agreement, *perplexities = plain_figures(model, original, original.tokenizer.encode(TEXT))
    report = audit(model, original, max_kl=float(kls.mean()) * 0.99, min_agreement=agreement)
    found = report.language
    assert (report.verdict, len(report.failures), found.tokens) == ("clean", 1, len(TEXT))
    assert "mean KL" in report.failures[0]
    assert found.passages[0].kls == pytest.approx(kls.tolist(), rel=1e-3)
    assert "".join(found.passages[0].pieces) == TEXT[1:]
    assert [found.kl, found.worst_kl] == pytest.approx(
        [kls.mean().item(), kls.max().item()], rel=1e-4
    )
    assert [found.perplexity, found.original_perplexity] == pytest.approx(perplexities, rel=1e-4)
    reach = 1.96 * float(kls.std()) / math.sqrt(len(kls))
    assert found.kl_interval == pytest.approx([found.kl - reach, found.kl + reach], rel=1e-3)
    assert found.agreement == report.outputs[0].agreement == agreement
    assert report.to_html().count('title="KL ') == len(TEXT)


def test_where_the_texts_part_has_the_originals_margin(original):
    found = audit(tiny.four_bit(tiny.decoder()), original, prompts="Why?", steps=24).language
    given = original.tokenizer("<s>Q: Why? A:", return_tensors="pt")
    options = {"max_new_tokens": 24, "do_sample": False, "output_logits": True}
    logits = original.model.generate(**given, **options, return_dict_in_generate=True).logits
    there = logits[found.parts_at][0]
    assert found.text != found.original_text
    assert (there.max() - there - found.margin).abs().min() < 1e-4 < found.margin
    assert found.tokens == len(logits)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_without_an_original(fault, original):
    edits, nodes, position = FAULTS[fault]
    (culprit,) = audit(tiny.decoder(*edits), original, alone=True).culprits
    assert (culprit.cause, culprit.position) == ("inconsistent", position)
    assert culprit.nodes[0] in nodes


def narrowed(model, kind, folder):
    if kind == "float16":
        return convert_float_to_float16(
            model, keep_io_types=True, disable_shape_infer=True, max_finite_val=6e4
        )
    if kind == "int8":
        quantize_dynamic(
            model, folder / "q.onnx", reduce_range=True, op_types_to_quantize=["MatMul"]
        )
        return folder / "q.onnx"
    return tiny.four_bit(model, 4)


@pytest.mark.parametrize("kind", ["float16", "int8", "4 bits with int8 activations"])
def test_rounding_is_no_fault_and_hides_none(kind, original, tmp_path):
    sound = audit(narrowed(tiny.decoder(), kind, tmp_path), original)
    assert (sound.verdict, sound.culprits) == ("clean", [])
    edits, nodes, position = FAULTS["positions that stop at twenty"]
    (culprit,) = audit(
        narrowed(tiny.decoder(*edits), kind, tmp_path), original, alone=True
    ).culprits
    assert ({*culprit.nodes}, culprit.position) == (nodes, position)


def test_a_cache_fault_shows_in_the_kl_and_names_the_tensor(original):
    report = audit(tiny.decoder(*FAULTS["another layer's values"][0]), original, prompts="Why?")
    (culprit,) = report.culprits
    assert "the cache 'past_0_value'" in culprit.message
    assert report.language.kl > 0.01


@pytest.mark.parametrize("limit", ["twenty", "hundred"])
def test_a_fault_in_every_way_of_feeding_is_found_against_the_original(limit, original):
    capped = "[hundred] hundred = Constant<value_int=100>()  "
    capped += f"[positions] positions = Min(position_ids, {limit})"
    report = audit(tiny.decoder(POSITIONS, capped), original, text=TEXT + OTHER_TEXT[:30])
    assert [(x.nodes[0], x.position) for x in report.culprits] == [
        ("positions", 21 if limit == "twenty" else 101)
    ]


def test_a_runtime_that_is_wrong_only_with_a_cache_is_the_culprit(original):
    def reverses(path, feeds):
        model = onnx.load(path)
        for node in model.graph.node:
            if node.name.partition("#")[0] == "join_keys1":
                node.input.reverse()
        names = (x.name for x in model.graph.output)
        return dict(zip(names, by_onnxruntime(model, feeds), strict=True))

    report = audit(tiny.decoder(), original, alone=True, prompts="Hi", steps=3, backend=reverses)
    assert [(x.kind, x.nodes) for x in report.culprits] == [("op", ["join_keys1"])]


@pytest.mark.parametrize("layout", ["merged", "two files"])
def test_a_fault_in_the_later_calls_own_graph_is_named(layout, original, tmp_path):
    for edits, nodes in (((), []), (FAULTS["keys joined in the wrong order"][0], ["join_keys1"])):
        first, later = tiny.decoder(), tiny.decoder(*edits)
        if layout == "merged":
            onnx.save(tiny.merged(first, later), tmp_path / "decoder_model_merged.onnx")
        else:
            onnx.save(first, tmp_path / "decoder_model.onnx")
            onnx.save(later, tmp_path / "decoder_with_past_model.onnx")
        report = audit(tmp_path, original)
        prefix = "if/then_branch/" if layout == "merged" else "decoder_with_past_model:"
        assert [x.nodes[0] for x in report.culprits] == [prefix + x for x in nodes]
        assert (len(report.nodes), report.unchecked) == (2 * len(first.graph.node), [])


def test_an_original_in_onnx_gives_the_same_figures(original):
    model = tiny.four_bit(tiny.decoder())
    report = lt.audit(model, original=tiny.decoder(), processor=original.folder, text=TEXT)
    assert report.verdict == "clean"
    assert report.language.kl == pytest.approx(audit(model, original).language.kl, rel=1e-3)


def test_a_text_as_people_save_it_scores_the_same_and_a_long_one_in_windows(original, command):
    onnx.save(tiny.decoder(), "m.onnx")
    Path("clean.txt").write_bytes((TEXT * 2).encode())
    Path("saved.txt").write_bytes((TEXT * 2).replace("\n", "\r\n").encode("utf-8-sig"))
    found = []
    for name in ("clean.txt", "saved.txt"):
        flags = ("--original", original.folder, "--text", name, "--json", "r.json")
        assert command("audit", "m.onnx", *flags)[0] == 0
        found.append(json.loads(Path("r.json").read_text())["language"])
    assert found[0]["perplexity"] == found[1]["perplexity"]
    assert [len(x["kls"]) for x in found[1]["passages"]] == [160, 2 * len(TEXT) - 160]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--prompt hi", "--processor"),
        ("--original ORIGINAL", "--prompt or --text"),
        ("--original ORIGINAL --text absent.txt", "absent.txt"),
        ("--original ORIGINAL --text wide.txt", "not text in UTF-8"),
        ("--original ORIGINAL --text empty.txt", "is empty"),
        ("--original ORIGINAL --text huge.txt", "limit of 4 MiB"),
        ("--original ORIGINAL --text wide.txt --json wide.txt", "--text"),
        ("--original ORIGINAL --prompt hi --steps 0", "steps is 0"),
        ("--original ORIGINAL --prompt " + "x" * 200, "the limit is 160"),
        ("--original ORIGINAL --prompt hi --inputs wide.txt", "cannot be given with"),
        ("--original ORIGINAL --image wide.txt", "reads only tokens"),
        ("--processor ORIGINAL --prompt hi --max-kl 1", "needs a language model with its original"),
        ("--original own_code --prompt hi", "never run"),
        ("--original pickled --prompt hi", "safetensors"),
    ],
)
def test_trouble_is_one_line(arguments, message, original, command):
    onnx.save(tiny.decoder(), "m.onnx")
    Path("wide.txt").write_text(TEXT, "utf-16")
    Path("empty.txt").write_text(" \n")
    Path("huge.txt").write_text("a " * 2**22)
    for name in ("own_code", "pickled"):
        Path(name).mkdir()
        original.tokenizer.save_pretrained(name)
    own = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    Path("own_code/config.json").write_text(json.dumps(own))
    Path("own_code/mine.py").write_text("open('ran', 'w')")
    original.model.config.save_pretrained("pickled")
    torch.save(original.model.state_dict(), "pickled/pytorch_model.bin")
    words = [str(original.folder) if x == "ORIGINAL" else x for x in arguments.split()]
    status, out, err = command("audit", "m.onnx", *words)
    assert (status, out, len(err), Path("ran").exists()) == (2, [], 1, False)
    assert message in err[0]


@pytest.mark.parametrize("is_onnx", [False, True])
def test_repair_meets_a_kl_on_other_text_too(is_onnx, original, tmp_path):
    model, tokens = tiny.four_bit(tiny.decoder()), original.tokenizer.encode(OTHER_TEXT)
    before = float(plain_figures(model, original, tokens)[0].mean())
    source = {
        "original": tiny.decoder() if is_onnx else original.folder,
        "processor": original.folder,
    }
    report = lt.repair(model, output=tmp_path / "m.onnx", text=TEXT, max_kl=before / 2, **source)
    assert report.ok
    assert report.after.held_out_kl < report.before.held_out_kl
    assert plain_figures(tmp_path / "m.onnx", original, tokens)[0].mean() <= before / 2
    assert report.after.size < 0.8 * report.unconverted.size


def test_repair_passes_a_model_with_the_runtimes_own_norm(tmp_path):
    (path, *_) = sorted((Path(__file__).parents[2] / "data/genai").rglob("*.onnx"))
    assert "SimplifiedLayerNormalization" in {x.op_type for x in onnx.load(path).graph.node}
    assert lt.repair(path, output=tmp_path / "m.onnx").ok
    assert [x.name for x in tmp_path.iterdir() if "checked" in x.name] == []


def test_a_prompt_beside_a_text_or_a_short_one_hides_nothing(original):
    late = tiny.decoder(*FAULTS["positions that stop at twenty"][0])
    assert audit(late, original, prompts="Hi", steps=2, text=TEXT).culprits[0].nodes == [
        "positions"
    ]
    swapped = tiny.decoder(*FAULTS["keys joined in the wrong order"][0])
    assert audit(swapped, original, text="a b", alone=True).culprits[0].nodes == ["join_keys1"]


def test_four_bits_hide_neither_a_wiped_cache_nor_a_late_position(original):
    wiped = tiny.four_bit(tiny.decoder(*FAULTS["a cache that is wiped at one length"][0]))
    assert [x.position for x in audit(wiped, original, alone=True).culprits] == [20]
    capped = "cap = Constant<value_int=100>()  [positions] positions = Min(position_ids, cap)"
    report = audit(
        tiny.four_bit(tiny.decoder(POSITIONS, capped)), original, text=TEXT + OTHER_TEXT[:60]
    )
    assert [x.nodes[0] for x in report.culprits] == ["positions"]


def test_faults_that_show_in_different_ways_are_both_named(original):
    edits = (
        x
        for name in ("a mask that lets padding in", "keys joined in the wrong order")
        for x in FAULTS[name][0]
    )
    report = audit(tiny.decoder(*edits), original, alone=True)
    assert {x.nodes[0] for x in report.culprits} == {"softmax0", "join_keys1"}
