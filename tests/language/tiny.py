"""A tiny Llama in plain ONNX operators, laid out as Optimum does, with room for planted faults."""

import numpy as np
import onnx

from tests.repairer.models import normal, parse

WIDTH, HEADS, HEAD, INNER, LAYERS, VOCABULARY, CONTEXT = 32, 2, 16, 64, 2, 258, 160

_ENDS = """decoder (
    int64[batch, tokens] input_ids, int64[batch, total] attention_mask,
    int64[batch, tokens] position_ids, {pasts}
) => (float[batch, tokens, 258] logits, {presents})"""
_START = """
    [embed] x0 = Gather(table, input_ids)
    [positions] positions = Identity(position_ids)
    [cos] c = Gather(cosines, positions)  [cos_axis] cos = Unsqueeze(c, one)
    [sin] s = Gather(sines, positions)  [sin_axis] sin = Unsqueeze(s, one)
    [total_shape] ts = Shape<start=1>(attention_mask)  [total] total = Squeeze(ts)
    [new_shape] ns = Shape<start=1>(input_ids)  [new] new = Squeeze(ns)
    [past] before = Sub(total, new)
    [rows] rows = Range(before, total, step)  [row_axis] row = Unsqueeze(rows, one)
    [columns] columns = Range(zero, total, step)
    [causal] causal = LessOrEqual(columns, row)
    [real] real = Cast<to=9>(attention_mask)  [real_axes] keys = Unsqueeze(real, one_two)
    [allowed] allowed = And(causal, keys)
    [mask] mask = Where(allowed, nothing, lowest)
"""
_NORM = """
    [{n}_square] {n}_s = Mul({x}, {x})  [{n}_mean] {n}_m = ReduceMean({n}_s, last)
    [{n}_eps] {n}_e = Add({n}_m, epsilon)  [{n}_root] {n}_r = Sqrt({n}_e)
    [{n}_divide] {n}_d = Div({x}, {n}_r)  [{n}] {n} = Mul({n}_d, {n}_w)
"""
_HEADS = """
    [{n}_proj] {n}_p = MatMul(a#, {n}_w)  [{n}_split] {n}_s = Reshape({n}_p, split)
    [{n}_heads] {n}_h = Transpose<perm=[0, 2, 1, 3]>({n}_s)
"""
_ROTATE = """
    [{n}_halves] {n}_a, {n}_b = Split<axis=-1, num_outputs=2>({n}_h)  [{n}_neg] {n}_n = Neg({n}_b)
    [{n}_turn] {n}_t = Concat<axis=-1>({n}_n, {n}_a)
    [{n}_cos] {n}_c = Mul({n}_h, cos)  [{n}_sin] {n}_i = Mul({n}_t, sin)
    [{n}] {n} = Add({n}_c, {n}_i)
"""
_LAYER = (
    _NORM.format(n="a#", x="x#")
    + "".join(_HEADS.format(n=f"{x}#") for x in "qkv")
    + "".join(_ROTATE.format(n=f"{x}#") for x in "qk")
    + """
    [join_keys#] present_#_key = Concat<axis=2>(past_#_key, k#)
    [join_values#] present_#_value = Concat<axis=2>(past_#_value, v#_h)
    [turn#] t# = Transpose<perm=[0, 1, 3, 2]>(present_#_key)
    [scores#] r# = MatMul(q#, t#)  [scale#] u# = Mul(r#, scale)  [masked#] w# = Add(u#, mask)
    [softmax#] p# = Softmax(w#)  [mix#] m# = MatMul(p#, present_#_value)
    [back#] e# = Transpose<perm=[0, 2, 1, 3]>(m#)  [merge#] f# = Reshape(e#, merge)
    [o#_proj] o# = MatMul(f#, o#_w)  [residual#] y# = Add(x#, o#)
    """
    + _NORM.format(n="b#", x="y#")
    + """
    [gate#_proj] g# = MatMul(b#, gate#_w)  [up#_proj] h# = MatMul(b#, up#_w)
    [sigmoid#] i# = Sigmoid(g#)  [silu#] j# = Mul(g#, i#)  [gated#] l# = Mul(j#, h#)
    [down#_proj] d# = MatMul(l#, down#_w)  [out#] x@ = Add(y#, d#)
    """
)
_MATRICES = {
    **{x: (f"self_attn.{x}_proj", WIDTH, WIDTH) for x in "qkvo"},
    **{x: (f"mlp.{x}_proj", WIDTH, INNER) for x in ("gate", "up")},
    "down": ("mlp.down_proj", INNER, WIDTH),
}


def weights():
    """By our names, each with the name that transformers has for it."""
    found = {
        "table": ("model.embed_tokens", normal(VOCABULARY, WIDTH)),
        "head": ("lm_head", normal(WIDTH, VOCABULARY, seed=1, scale=0.4)),
        "z_w": ("model.norm", 1 + normal(WIDTH, seed=2, scale=0.1)),
    }
    for at in range(LAYERS):
        for name, (theirs, *shape) in _MATRICES.items():
            value = normal(*shape, seed=len(found), scale=1.2 / np.sqrt(shape[0]))
            found[f"{name}{at}_w"] = f"model.layers.{at}.{theirs}", value
        for name, theirs in (("a", "input_layernorm"), ("b", "post_attention_layernorm")):
            value = 1 + normal(WIDTH, seed=len(found), scale=0.1)
            found[f"{name}{at}_w"] = f"model.layers.{at}.{theirs}", value
    return found


def decoder(*edits):
    """`edits` are texts of the model, each followed by what takes its place."""
    caches = [f"{at}_{x}" for at in range(LAYERS) for x in ("key", "value")]
    ends = _ENDS.format(
        pasts=", ".join(f"float[batch, 2, past, 16] past_{x}" for x in caches),
        presents=", ".join(f"float[batch, 2, total, 16] present_{x}" for x in caches),
    )
    layers = (_LAYER.replace("#", str(at)).replace("@", str(at + 1)) for at in range(LAYERS))
    last = _NORM.format(n="z", x=f"x{LAYERS}") + "[head] logits = MatMul(z, head)"
    text = f"{ends} {{ {_START} {''.join(layers)} {last} }}"
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    angles = np.outer(range(CONTEXT), np.tile(10000.0 ** -(np.arange(0, HEAD, 2) / HEAD), 2))
    integers = {"one": [1], "one_two": [1, 2], "last": [-1], "zero": 0, "step": 1, "two": [2]}
    integers |= {"split": [0, 0, HEADS, HEAD], "merge": [0, 0, WIDTH], "twenty": 20, "seventy": 70}
    floats = {"cosines": np.cos(angles), "sines": np.sin(angles), "epsilon": 1e-6, "nothing": 0}
    floats |= {"lowest": np.finfo(np.float32).min, "scale": HEAD**-0.5}
    constants = {name: np.array(x, np.int64) for name, x in integers.items()}
    constants |= {name: np.array(x, np.float32) for name, x in floats.items()}
    constants |= {name: x for name, (_, x) in weights().items()}
    return parse(text, 21, **{name: x for name, x in constants.items() if name in text})


def merged(first, later):
    """Both in the branches of one If, as Optimum merges decoders."""
    model = onnx.ModelProto()
    model.CopyFrom(later)
    bodies = {
        name: onnx.helper.make_graph(x.graph.node, name, [], x.graph.output)
        for name, x in (("then_branch", later), ("else_branch", first))
    }
    outputs = [x.name for x in later.graph.output]
    del model.graph.node[:]
    model.graph.node.append(
        onnx.helper.make_node("If", ["use_cache_branch"], outputs, "if", **bodies)
    )
    model.graph.input.append(onnx.helper.make_tensor_value_info("use_cache_branch", 9, [1]))
    return model


def four_bit(model, accuracy_level=None):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    options = {"block_size": 32, "is_symmetric": True, "accuracy_level": accuracy_level}
    (quantiser := MatMulNBitsQuantizer(model, **options)).process()
    quantiser.model.topological_sort()
    return quantiser.model.model


def save_original(folder):
    """The same model for transformers, with a tokenizer of bytes and a chat template."""
    import tokenizers
    import torch
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": LAYERS}
    ends = {"bos_token_id": 256, "eos_token_id": 257, "max_position_embeddings": CONTEXT}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_attention_heads=HEADS, **sizes, **ends
    )
    model = transformers.LlamaForCausalLM(config)
    state = {f"{n}.weight": x if "embed" in n else x.T.copy() for n, x in weights().values()}
    model.load_state_dict({name: torch.tensor(x) for name, x in state.items()})
    model.save_pretrained(folder)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({x: at for at, x in enumerate(letters)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template = "<s>Q: {{ messages[0].content }} A:"
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer
