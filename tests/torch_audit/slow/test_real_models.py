import pytest
import torch
import transformers

from benchmarks import ports
from leantensor.torch import audit_compile, audit_export
from tests.torch_audit.modules import blamed, exported


class ByKeyword(torch.nn.Module):
    """TorchScript passes every default by position, which Hugging Face's models refuse."""

    def __init__(self, model, *names):
        super().__init__()
        self.model, self.names = model, names
        model.config.use_cache = False
        self.eval()

    def forward(self, *values):
        return self.model(**dict(zip(self.names, values, strict=True)))


def tokens(*shape):
    return torch.randint(1000, 20000, shape, generator=torch.Generator().manual_seed(0))


def resnet18():
    return ports.resnet18()[1:]


def minilm():
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    mask = (torch.arange(19) < torch.tensor([[19], [12]])).long()
    return ByKeyword(model, "input_ids", "attention_mask"), (tokens(2, 19), mask)


def distilgpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return ByKeyword(model, "input_ids"), (tokens(1, 12),)


def whisper():
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    sound = torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0)) * 0.4
    begun = torch.tensor([[50258, 50259, 50359, 50363]])
    return ByKeyword(model, "input_features", "decoder_input_ids"), (sound, begun)


@pytest.mark.parametrize(
    ("build", "dynamo"),
    [(resnet18, True), (resnet18, False), (minilm, True), (distilgpt2, True), (whisper, True)],
)
def test_a_right_export_is_clean(build, dynamo):
    assert audit_export(*build(), dynamo=dynamo).verdict == "clean"


@pytest.mark.parametrize(("build", "backward"), [(resnet18, True), (minilm, False)])
def test_a_right_compilation_is_clean(build, backward):
    with torch.set_grad_enabled(backward):
        assert audit_compile(*build(), backward=backward).verdict == "clean"


def test_two_faults_planted_in_minilm(tmp_path):
    module, args = minilm()
    axes = {name: {0: "batch", 1: "tokens"} for name in module.names}
    options = {"input_names": list(axes), "dynamic_axes": axes}
    file = exported(module, args, tmp_path / "m.onnx", **options)
    report = audit_export(module, args, file)
    assert (report.verdict, len(report.input_sets)) == ("clean", 3)

    layers = module.model.encoder.layer
    layers[1].intermediate.intermediate_act_fn = torch.nn.GELU("tanh")
    layers[4].attention.output.LayerNorm.eps = 1e-2
    assert blamed(audit_export(module, args, file)) == [
        ("export", "model.encoder.layer.1.intermediate.intermediate_act_fn"),
        ("export", "model.encoder.layer.4.attention.output.LayerNorm"),
    ]
