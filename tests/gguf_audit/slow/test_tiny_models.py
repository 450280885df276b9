"""Sound files are clean, and each planted fault is named alone."""

import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import leantensor as lt
from benchmarks import llama_cpp
from benchmarks.language import SEEN, UNSEEN
from leantensor.formats.gguf import taps
from leantensor.formats.gguf.file import GgufFile
from leantensor.formats.gguf.partners import paired_rows
from leantensor.torch.audits.hub_weights import HubWeights
from tests.gguf_audit.slow.conftest import FAMILIES

TEXT, KINDS = SEEN[:150], ("F16", "Q4_K_M")


def audit(made, family, path, options="", **more):
    path = made.home / f"{family}-{path}.gguf" if path in KINDS else path
    given = {"original": made.home / family, "text": TEXT, "backend": made.backend + options}
    return lt.audit(path, **given | more)


def assert_clean(report):
    assert (report.verdict, report.notes, report.unchecked) == ("clean", [], []), str(report)


def edited(source, target, changes=None, edit=None, without=()):
    """`edit` changes the tensors' bytes, which have a row for each of the tensor's."""
    file = GgufFile(source)
    raw = {n: x.raw().reshape(*x.shape[:-1], -1) for n, x in file.tensors.items()}
    edit and edit(raw)
    kept = [x for name, x in file.tensors.items() if name not in without]
    file.write(target, changes or {}, kept, lambda x: np.ascontiguousarray(raw[x.name]))
    return target


def swapping(a, b):
    return {"edit": lambda raw: raw.update({a: raw[b], b: raw[a]})}


def unpermute(raw):
    for name in ("blk.1.attn_q.weight", "blk.1.attn_k.weight"):
        raw[name] = raw[name][np.argsort(paired_rows(len(raw[name]), 64))]


def zero_a_block(raw):
    row = raw["blk.0.ffn_up.weight"][77]
    row[: 144 if len(row) == 144 else 64] = 0


def add_one(raw):
    raw["blk.1.ffn_norm.weight"] = (raw["blk.1.ffn_norm.weight"].view(np.float32) + 1).view(
        np.uint8
    )


def setting(key, value):
    return {"changes": {key: value}}, [key]


GATE, UP = "blk.0.ffn_gate.weight", "blk.0.ffn_up.weight"
OUTPUTS = "blk.0.attn_output.weight", "blk.1.attn_output.weight"
# Each has its family, its edits, the names of its culprit, and words of its message.
FAULTS = {
    "unpermuted": (
        "llama",
        {"edit": unpermute},
        ["blk.1.attn_q.weight", "blk.1.attn_k.weight"],
        "unpermuted",
    ),
    "gate and up swapped": ("llama", swapping(GATE, UP), [GATE, UP], "swapped"),
    "layers swapped": ("llama", swapping(*OUTPUTS), OUTPUTS, "swapped"),
    "a zeroed block": ("llama", {"edit": zero_a_block}, [UP], "row 77 and column 0, is zero"),
    "a norm's offset": ("llama", {"edit": add_one}, ["blk.1.ffn_norm.weight"], "plus 1"),
    "no rotary factors": (
        "llama",
        {"without": ["rope_freqs.weight"]},
        ["rope_freqs.weight"],
        "missing",
    ),
    "no output": ("llama", {"without": ["output.weight"]}, ["output.weight"], "missing"),
    "no product": ("llama", {"without": [GATE]}, [GATE], "missing"),
    "no bias": ("qwen2", {"without": ["blk.1.attn_v.bias"]}, ["blk.1.attn_v.bias"], "missing"),
    "experts swapped": (
        "qwen3_moe",
        swapping("blk.1.ffn_gate_exps.weight", "blk.0.ffn_gate_exps.weight"),
        ["blk.0.ffn_gate_exps.weight", "blk.1.ffn_gate_exps.weight"],
        "swapped",
    ),
    "rotary base": (
        "llama",
        *setting("llama.rope.freq_base", 1e4),
        "10000, and the original has 50000",
    ),
    "rotary scaling": ("qwen2", *setting("qwen2.rope.scaling.factor", 2.0), "yarn scaling by 2"),
    "epsilon": ("llama", *setting("llama.attention.layer_norm_rms_epsilon", 1e-6), "1e-06"),
    "window": ("gemma2", *setting("gemma2.attention.sliding_window", 64), "has 16"),
    "experts used": ("qwen3_moe", *setting("qwen3moe.expert_used_count", 1), "has 2"),
    "end token": ("llama", *setting("tokenizer.ggml.eos_token_id", 0), "stops at 1"),
    "start token": ("llama", *setting("tokenizer.ggml.add_bos_token", True), "<|start|>"),
    "digits": ("llama", *setting("tokenizer.ggml.pre", "smollm"), "llama.cpp makes"),
    "template": (
        "llama",
        *setting("tokenizer.chat_template", "{{ messages[0].content }}"),
        "writes",
    ),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_sound_file_is_clean(made, family, kind):
    assert_clean(report := audit(made, family, kind))
    assert report.conversion.matched == len(report.nodes) > 30
    half = 2e-3 if "moe" in family else 1e-4  # A near-tie may choose another expert.
    assert report.language.kl < (half if kind == "F16" else 1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_alone_and_mended(made, fault, kind, tmp_path):
    family, edits, names, words = FAULTS[fault]
    path = edited(made.home / f"{family}-{kind}.gguf", tmp_path / "faulty.gguf", **edits)
    report = audit(made, family, path)
    assert [sorted(x.nodes) for x in report.culprits] == [sorted(names)], str(report)
    assert words in report.culprits[0].message
    if kind == "Q4_K_M":
        given = {"original": made.home / family, "text": TEXT, "backend": made.backend}
        lt.repair(path, output=tmp_path / "mended.gguf", **given).raise_if_failed()
        sound, mended = (
            gguf.GGUFReader(x)
            for x in (made.home / f"{family}-{kind}.gguf", tmp_path / "mended.gguf")
        )
        assert {x.name for x in mended.tensors} == {x.name for x in sound.tensors}


@pytest.mark.parametrize(
    ("factor", "noise", "words"), [(1.06, 0, "times"), (1, 0.135, "throughout")]
)
def test_a_weight_that_is_a_little_off_everywhere_is_named(made, factor, noise, words, tmp_path):
    shutil.copytree(made.home / "llama", folder := tmp_path / "other")
    weights = load_file(folder / "model.safetensors")
    x = weights["model.layers.0.mlp.up_proj.weight"]
    x += (factor - 1) * x + noise * x.std() * np.random.default_rng(0).standard_normal(x.shape)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (culprit,) = audit(made, "llama", "Q4_K_M", original=folder).culprits
    assert (culprit.nodes, words in culprit.message) == ([UP], True)


def test_an_importance_matrix_excuses_a_blocks_scale_and_not_its_levels(made, tmp_path):
    def rescale(raw):
        raw[UP][5, :4].view(np.float16)[:] *= 1.6

    def scramble(raw):
        raw[UP][5, 16:48] = raw[UP][6, 16:48]

    weighted = {"quantize.imatrix.dataset": "text"}
    for keys, edit, count in ((weighted, rescale, 0), ({}, rescale, 1), (weighted, scramble, 1)):
        path = edited(
            made.home / "llama-Q4_K_M.gguf", tmp_path / f"{count}{edit.__name__}.gguf", keys, edit
        )
        assert len(audit(made, "llama", path).culprits) == count


def test_all_faults_show_in_one_run(made, tmp_path):
    def several(raw):
        unpermute(raw), zero_a_block(raw), swapping(*OUTPUTS)["edit"](raw)

    changes = {"llama.rope.freq_base": 1e4, "tokenizer.ggml.eos_token_id": 0}
    report = audit(
        made,
        "llama",
        edited(made.home / "llama-Q4_K_M.gguf", tmp_path / "f.gguf", changes, several),
    )
    causes = ["setting", "tokenizer", "weight", "weight_misplaced", "weight_permuted"]
    assert sorted(x.cause for x in report.culprits) == causes


def test_a_graph_that_is_not_the_originals_is_named_by_its_node(made, tmp_path):
    """No key of the file says which activation it has."""
    shutil.copytree(made.home / "llama", folder := tmp_path / "other")
    (folder / "config.json").write_text(
        (folder / "config.json").read_text().replace("silu", "relu")
    )
    (culprit,) = audit(made, "llama", "Q4_K_M", original=folder).culprits
    assert (len(culprit.nodes), culprit.op_types[0]) == (2, "SWIGLU")
    assert culprit.original_module.startswith("model.layers.0.mlp")


@pytest.mark.parametrize("activation", ["gelu", "quick_gelu"])
def test_the_other_form_of_gelu_is_a_loss_and_a_third_is_a_fault(made, activation, tmp_path):
    shutil.copytree(made.home / "gpt2", folder := tmp_path / "other")
    config = folder / "config.json"
    config.write_text(config.read_text().replace("gelu_new", activation))
    report = audit(made, "gpt2", "F16", original=folder)
    if activation == "quick_gelu":
        assert [x.op_types for x in report.culprits] == [["GELU", "GELU"]]
        return
    assert_clean(report)
    (loss,) = (x for x in report.conversion.losses if x.nodes[0] == "GELU in its tanh form")
    assert (len(loss.nodes), 1e-5 < loss.error < 1e-2) == (3, True)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_original_stays_as_narrow_as_its_file_and_computes_in_float32(made, family):
    folder, tokens = str(made.home / family), list(range(3, 40))
    original = HubWeights(folder, "logits")
    wide = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    right = wide(torch.tensor([tokens])).logits[0].detach().numpy()
    np.testing.assert_allclose(original.outputs(tokens), right, atol=2e-4)
    # Gemma's scale for its embeddings is a buffer, which would be rounded.
    size = 4 if family in ("llama", "gemma2") else 2
    assert {x.itemsize for x in original.weights.values()} == {size}


def test_an_original_that_changes_its_weights_in_place_and_has_a_stray_file(tmp_path):
    sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 3, "rescale_every": 1}
    torch.manual_seed(0)
    model = transformers.RwkvForCausalLM(transformers.RwkvConfig(**sizes))
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) / 4
    model.bfloat16().save_pretrained(tmp_path)
    (tmp_path / "consolidated.safetensors").write_text("a pointer of Git LFS")
    original = HubWeights(str(tmp_path), "logits")
    right = model.float().eval()(torch.tensor([[1, 2, 3]])).logits[0].detach().numpy()
    assert {x.itemsize for x in original.weights.values()} == {2}
    np.testing.assert_allclose(original.outputs([1, 2, 3]), right, atol=1e-4)


def test_a_config_that_understates_the_type_of_its_weights_rounds_none(made, tmp_path):
    shutil.copytree(made.home / "llama", folder := tmp_path / "other")
    config = folder / "config.json"
    config.write_text(config.read_text().replace("float32", "bfloat16"))
    assert_clean(audit(made, "llama", "F16", original=folder))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_large_weight_is_judged_some_rows_at_a_time(made, family, monkeypatch):
    whole = audit(made, family, "Q4_K_M", original=None)
    monkeypatch.setattr(taps, "_MOST_DECODED", 100 * 256)
    assert_clean(report := audit(made, family, "Q4_K_M", original=None))
    assert [x.shapes for x in report.nodes] == [x.shapes for x in whole.nodes]


PLANT = """
import ctypes, sys
if any(x.endswith(":LlamaCpp") for x in sys.orig_argv):
    import numpy as np
    from leantensor.backends.runtimes.llama_cpp import LlamaCpp
    def computed(self, tensor):
        fields = tensor.contents
        if fields.name == b"ffn_up-1" and {condition}:
            count = int(np.prod(fields.ne[:]))
            data = ctypes.cast(fields.data, ctypes.POINTER(ctypes.c_float))
            values = np.ctypeslib.as_array(data, (count,))
            {action}
    LlamaCpp.computed = computed
"""


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("condition", "action", "when"),
    [
        ("fields.ne[1] == 1", "values *= 1.03", "on one token"),
        ("fields.ne[1] > 8", "values[-1] += 1", "at once"),
    ],
)
def test_a_wrong_kernel_is_named_without_an_original(
    made, kind, condition, action, when, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(PLANT.format(condition=condition, action=action))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(taps, "_MOST_DECODED", 100 * 256 if kind == "F16" else 2**30)
    (culprit,) = audit(made, "llama", kind, original=None).culprits
    assert (culprit.kind, culprit.nodes, culprit.op_types) == ("op", ["ffn_up-1"], ["MUL_MAT"])
    assert when in culprit.message


@pytest.mark.parametrize(
    "options",
    [
        "flash_attn=off,cache_type=f32",
        "flash_attn=on",
        "cache_type=q8_0",
        "cache_type=q4_0",
        "gpu_layers=all",
    ],
)
def test_each_option_is_obeyed_and_clean(made, options):
    assert_clean(report := audit(made, "llama", "F16", f",{options}"))
    assert ("FLASH_ATTN_EXT" in {x.op_type for x in report.nodes}) == ("off" not in options)
    if "q4_0" in options:
        first = report.conversion.losses[0]
        assert (first.nodes, first.kl) == (
            ["the cache in q4_0"],
            pytest.approx(report.language.kl, rel=0.3),
        )


def test_the_search_tries_other_lengths(made):
    assert_clean(report := audit(made, "llama", "Q4_K_M", original=None, explore=4))
    assert 1 in report.exploration.sizes["tokens"]


def test_the_estimates_add_up_to_the_kl(made):
    report = audit(made, "llama", "Q4_K_M")
    assert sum(x.kl for x in report.conversion.losses) == pytest.approx(report.language.kl, rel=0.4)


@pytest.mark.parametrize("number", llama_cpp.BUILDS[1:])
def test_older_builds_are_audited_alike(made, number):
    backend, usual = (
        f"llama.cpp:lib={llama_cpp.build(number)},threads=1",
        audit(made, "llama", "Q4_K_M"),
    )
    for options in ("", ",flash_attn=on,cache_type=q8_0"):
        assert_clean(report := audit(made, "llama", "Q4_K_M", backend=backend + options))
        assert report.language.kl == pytest.approx(usual.language.kl, rel=0.1)


def test_a_prompt_needs_nothing_but_the_file_and_llama_cli(made, command, monkeypatch):
    monkeypatch.setenv("PATH", str(llama_cpp.build() / "bin"))
    status, out, _ = command(
        "audit", made.home / "llama-F16.gguf", "--prompt", "Why?", "--steps", 5
    )
    report = audit(made, "llama", "F16", text=None, prompts="Why?", steps=5)
    assert (status, report.language.text == report.language.original_text) == (0, True)
    assert f"writes    {report.language.text!r}" in out


def test_the_library_is_found_where_llama_cpp_python_keeps_it(made, tmp_path, monkeypatch):
    (package := tmp_path / "llama_cpp").mkdir()
    (package / "__init__.py").touch()
    (package / "lib").symlink_to(llama_cpp.build() / "lib")
    monkeypatch.syspath_prepend(tmp_path)
    assert_clean(lt.audit(made.home / "llama-F16.gguf"))


def test_split_files_are_one_model(made, tmp_path):
    llama_cpp.tool(
        "llama-gguf-split",
        "--split-max-tensors",
        8,
        made.home / "llama-Q4_K_M.gguf",
        tmp_path / "m",
    )
    first, second, _ = sorted(tmp_path.glob("*.gguf"))
    assert_clean(audit(made, "llama", second))
    second.unlink()
    with pytest.raises(FileNotFoundError, match=r"00002-of-00003.* a part of the model"):
        audit(made, "llama", first)


def test_repair_chooses_types_for_a_budget(made, tmp_path):
    given = {"original": made.home / "llama", "backend": made.backend}
    usual = audit(made, "llama", "Q4_K_M", text=UNSEEN[:300]).language.kl
    report = lt.repair(
        made.home / "llama-F16.gguf",
        output=tmp_path / "m.gguf",
        text=SEEN[:400],
        max_kl=usual / 2,
        **given,
    )
    report.raise_if_failed()
    assert audit(made, "llama", tmp_path / "m.gguf", text=UNSEEN[:300]).language.kl < 0.6 * usual
    assert report.after.size < 0.5 * report.before.size
    assert len({x.tensor_type for x in gguf.GGUFReader(tmp_path / "m.gguf").tensors}) > 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("cut.gguf", "is truncated"),
        ("head.gguf", "head.gguf"),
        ("foreign.gguf", "is not a GGUF file"),
        ("absent.gguf", "absent.gguf"),
        ("m.gguf --backend onnxruntime", "runs only on llama.cpp"),
        ("m.gguf --backend llama.cpp:lib=nowhere", "no libllama"),
        ("m.gguf --backend llama.cpp:lib=other", "is not one that can be audited"),
        ("m.gguf --backend BACKEND,cache_type=q9", "must be one of"),
        ("m.gguf --backend BACKEND,cache_type=q4_0,flash_attn=off", "refuses these options"),
        ("m.gguf --inputs m.gguf", "takes prompts and text"),
        ("m.gguf --json m.gguf", "MODEL"),
        ("m.gguf --original m.gguf", "Hugging Face folder or id"),
        ("unknown.gguf --backend BACKEND", "unknown model architecture"),
    ],
)
def test_trouble_is_one_line(made, arguments, message, command):
    whole = (made.home / "llama-F16.gguf").read_bytes()
    for name, content in {
        "m": whole,
        "cut": whole[:-999],
        "head": whole[:999],
        "foreign": b"PK" * 9,
    }.items():
        Path(f"{name}.gguf").write_bytes(content)
    edited("m.gguf", Path("unknown.gguf"), {"general.architecture": "alpaca9"})
    Path("other").mkdir()
    shutil.copy(next((llama_cpp.build() / "lib").glob("libz.so*")), "other/libllama.so")
    status, out, err = command("audit", *arguments.replace("BACKEND", made.backend).split())
    assert (status, out, len(err)) == (2, [], 1)
    assert message in err[0]


def test_a_build_whose_callback_is_elsewhere_gets_one_line(made, command, tmp_path, monkeypatch):
    stub = (
        PLANT.partition("    def computed")[0]
        + """
    from leantensor.backends.runtimes.llama_binding import Libllama
    def locate(self, real=Libllama._locate):
        real(self)
        self._cache += 16
    Libllama._locate = locate
"""
    )
    (tmp_path / "sitecustomize.py").write_text(stub)
    monkeypatch.syspath_prepend(tmp_path)
    status, _, (line,) = command("audit", made.home / "llama-F16.gguf", "--backend", made.backend)
    assert (status, "fails a trial on a tiny model" in line) == (2, True)
