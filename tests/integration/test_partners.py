"""The libraries that people train with, and the tensor subclasses that they bring."""

import copy
import io
import pickle
import runpy
import zipfile

import pytest
import torch
import torch.distributed as distributed
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import rocm_accel
from tests import formulas
from tests.adapters.transformers.models import IS_V5, batch, build, logits_and_gradients
from tests.support import ATTENTION, ROOT, assert_near, results_and_gradients

FP32 = 1e-4


def test_the_trainer_example_learns_as_with_stock(device, routes, monkeypatch):
    pytest.importorskip("accelerate")
    main = runpy.run_path(ROOT / "examples/train_with_trainer.py")["main"]
    arguments = ["--steps", "5", "--longest", "12"]
    on_gpu = device.type == "cuda"
    # Triton's interpreter is slow, and a GPU's attention would stay with the host at this size.
    rope = "triton" if on_gpu else "torch"
    monkeypatch.setenv("ROCM_ACCEL_ROPE", rope)
    monkeypatch.setenv("ROCM_ACCEL_ATTENTION", ATTENTION)
    ours = main(arguments)
    monkeypatch.setenv("ROCM_ACCEL", "0")
    stock = main(arguments)
    assert stock[-1] < 0.9 * stock[0]
    assert ours == pytest.approx(stock, rel=torch.finfo(torch.bfloat16).eps if on_gpu else FP32)
    assert (routes.calls("rope"), routes.calls("attention")) == ({rope: 10}, {ATTENTION: 10})


def holds_our_name(path):
    if not zipfile.is_zipfile(path):
        return b"rocm_accel" in path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return any(b"rocm_accel" in archive.read(name) for name in archive.namelist())


@pytest.mark.parametrize("flash_arguments", [False, True])
def test_lora_in_a_trainer_without_padding(routes, tmp_path, flash_arguments):
    """Against stock on padded rows, where no document can see another."""
    peft = pytest.importorskip("peft")
    documents = [
        {"input_ids": row[:n].tolist()}
        for row, n in zip(batch("plain")["input_ids"], (5, 14, 9), strict=True)
    ]

    def padded(rows):
        tokens = [torch.tensor(row["input_ids"]) for row in rows]
        labels = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}

    def train(collator):
        lora = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False
        )
        model = peft.get_peft_model(build("llama", use_cache=False), lora)
        arguments = transformers.TrainingArguments(
            tmp_path,
            **{"max_steps": 2, "save_steps": 2, "optim": "sgd", "learning_rate": 0.5},
            **{"gradient_checkpointing": True, "use_cpu": True, "report_to": "none"},
        )
        trainer = transformers.Trainer(model, arguments, data_collator=collator, train_dataset=documents)
        weights = [p for p in model.parameters() if p.requires_grad]
        before = [p.detach().clone() for p in weights]
        trainer.train()
        changes = [p.detach() - old for p, old in zip(weights, before, strict=True)]
        return [change / change.abs().max() for change in changes], trainer.evaluate(documents)["eval_loss"]

    stock_changes, stock_loss = train(padded)
    rocm_accel.enable(anywhere=True, strict=True, rope="torch")
    changes, loss = train(
        transformers.DataCollatorWithFlattening(
            return_flash_attn_kwargs=flash_arguments, return_seq_idx=flash_arguments
        )
    )
    assert_near(changes, stock_changes, FP32)
    assert loss == pytest.approx(stock_loss, rel=FP32)
    assert routes.calls("rope") == routes.calls("attention") == {"torch": 10}
    saved = list((tmp_path / "checkpoint-2").iterdir())
    assert "adapter_model.safetensors" in [path.name for path in saved]
    assert not any(map(holds_our_name, saved))


@pytest.fixture
def apply_liger(monkeypatch):
    """Liger has no undo of its own."""
    liger = pytest.importorskip("liger_kernel.transformers")
    for name in ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP"):
        monkeypatch.setattr(modeling_llama, name, getattr(modeling_llama, name))
    monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "forward", modeling_llama.LlamaForCausalLM.forward)
    return liger.apply_liger_kernel_to_llama


@pytest.mark.skipif(not IS_V5, reason="Liger needs transformers 5")
@pytest.mark.parametrize("liger_rope", [False, True])
@pytest.mark.parametrize("ours_first", [False, True])
def test_training_on_liger_s_kernels(device, routes, enable, apply_liger, ours_first, liger_rope):
    tokens = batch("plain", device)["input_ids"][:1, :5]
    inputs = {"input_ids": tokens, "labels": tokens, "position_ids": tokens.new_tensor([[0, 1, 0, 1, 2]])}

    def run(**options):
        model = build("llama", device, num_hidden_layers=1).train()
        loss = model(**inputs, use_cache=False, **options).loss
        return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]

    stock = run()
    # These two do not run in Triton's interpreter.
    others = dict.fromkeys(("rms_norm", "swiglu"), device.type == "cuda")
    steps = [enable, lambda: apply_liger(rope=liger_rope, **others)]
    for step in steps if ours_first else steps[::-1]:
        step()
    # Options for Liger's loss pass through every layer.
    assert_near(run(return_token_accuracy=True, accum_dtype=torch.float32), stock, FP32)
    assert routes.calls("attention") == {ATTENTION: 1}
    assert routes.calls("rope") == ({} if liger_rope else {"triton": 1})


@pytest.mark.parametrize("built_while_enabled", [False, True])
def test_a_model_is_saved_on_the_other_side_of_enable(routes, built_while_enabled):
    if not IS_V5:
        pytest.skip("this transformers cannot pickle the stock model")

    def switch(on):
        return rocm_accel.enable(anywhere=True, rope="torch") if on else rocm_accel.disable()

    stock = logits_and_gradients(build("llama"), batch("left"))
    switch(built_while_enabled)
    model = build("llama")
    logits_and_gradients(model, batch("left"))
    switch(not built_while_enabled)
    torch.save(model, file := io.BytesIO())
    assert b"rocm_accel" not in file.getvalue() + pickle.dumps(model)
    switch(True)
    routes.reset()
    for twin in (torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(model)):
        assert_near(logits_and_gradients(twin, batch("left")), stock, FP32)
    assert routes.calls("rope") == routes.calls("attention") == {"torch": 4}


class Tagged(torch.Tensor):
    pass


@pytest.fixture
def as_dtensor(process_group):
    process_group(distributed.HashStore())
    mesh = init_device_mesh("cpu", (1,))
    return lambda x: distribute_tensor(x, mesh, [Shard(0)])


@pytest.mark.parametrize("subclass", ["DTensor", "Tagged"])
def test_a_subclass_stays_with_the_host(routes, as_dtensor, subclass):
    convert = as_dtensor if subclass == "DTensor" else lambda x: x.as_subclass(Tagged)
    tensors = [convert(x) for x in (*torch.randn(3, 2, 4, 5, 8), *torch.randn(2, 2, 5, 8))]

    def layer(q, k, v, cos, sin):
        q, k = modeling_llama.apply_rotary_pos_emb(q, k, cos, sin)
        out, _ = ALL_ATTENTION_FUNCTIONS["sdpa"](torch.nn.Module(), q, k, v, None, is_causal=False)
        assert type(out).__name__ == subclass
        return out.to_local() if subclass == "DTensor" else out

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        stock = layer(*tensors)
        rocm_accel.enable(anywhere=True)
        assert torch.equal(layer(*tensors), stock)
    for op in ("rope", "attention"):
        assert routes.reasons(op) == f"an argument is a {subclass}, not a plain tensor"
        assert routes.calls(op) == {"host": 1}


def test_the_ops_compute_a_subclass_in_plain_pytorch(routes):
    x, angles = torch.randn(2, 5, 2, 8), torch.randn(5, 8)

    def ours(x):
        tagged = x.as_subclass(Tagged)
        return rocm_accel.attention(rocm_accel.rope(tagged, angles=angles), x, x, causal=True)

    def formula(x):
        return formulas.attend(
            formulas.rotate(x, angles.cos()[:, None], angles.sin()[:, None]), x, x, causal=True
        )

    results = results_and_gradients(ours, [x])
    assert_near(results, results_and_gradients(formula, [x], torch.float64), 2e-5)
    assert type(results[0]) is Tagged
    assert routes.calls("rope") == routes.calls("attention") == {"host": 1}


def test_the_ops_ask_for_a_dtensor_s_shard(as_dtensor):
    x = torch.randn(2, 5, 2, 8)
    with pytest.raises(TypeError, match=r"q is a DTensor: .* q.to_local\(\)"):
        rocm_accel.rope(as_dtensor(x), angles=torch.randn(5, 8))
    with pytest.raises(TypeError, match="v is a DTensor"):
        rocm_accel.attention(x, x, as_dtensor(x))
