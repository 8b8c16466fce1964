"""Models of the `transformers` library, unmodified, beside their plain runs."""

import copy
import functools
import math

import pytest
import torch
from torch.testing import assert_close

import lazyops
from lazyops import fuse
from tests import stored
from tests.conftest import TARGETS

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.usefixtures("any_backend"), pytest.mark.filterwarnings("ignore::FutureWarning")]

SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 50}
DECODER = {"intermediate_size": 48, "max_position_embeddings": 4096, "pad_token_id": 0}
GROUPED = {**DECODER, "num_key_value_heads": 1, "head_dim": 8}
FAMILIES = {
    "llama": GROUPED,
    "gpt2": {"max_position_embeddings": 4096, "attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0},
    "gemma2": {**GROUPED, "sliding_window": 70},
    "qwen3": GROUPED,
    "gpt_neox": DECODER,
    "bert": {**DECODER, "attention_probs_dropout_prob": 0, "hidden_dropout_prob": 0},
    "t5": {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 1, "dropout_rate": 0, "decoder_start_token_id": 0},
}
HEADS = {"bert": "AutoModelForMaskedLM", "t5": "AutoModelForSeq2SeqLM"}


def model_of(family, **changes):
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    config.update(SIZES | changes)
    if hasattr(config, "layer_types"):
        config.layer_types = config.layer_types[: config.num_hidden_layers]
    head = getattr(transformers, HEADS.get(family, "AutoModelForCausalLM"))
    return head.from_config(config, attn_implementation="eager").train()


def batch_of(length, is_padded=True):
    """One sequence is padded on the left, so that some of its queries see no key."""
    tokens, mask = torch.randint(3, 50, (2, length)), torch.ones(2, length, dtype=torch.int64)
    mask[0, :9], mask[1, -40:] = 0, 0
    if not is_padded:
        return {"input_ids": tokens, "labels": tokens, "use_cache": False}
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def step(model, batch):
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    return loss.detach(), torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


def losses_of(model, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for batch in batches:
        losses.append(step(model, batch)[0])
        optimizer.step()
    return losses, list(model.parameters())


@pytest.mark.parametrize("target", [TARGETS[3], TARGETS[4]], indirect=True)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_it_trains_as_the_plain_model_does(target, family):
    plain, batches = model_of(family), [batch_of(300, is_padded=False) for _ in range(3)]
    assert_close(losses_of(fuse(copy.deepcopy(plain)), batches), losses_of(plain, batches))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch(family):
    plain, batch = model_of(family), batch_of(200)
    assert_close(step(fuse(plain), batch), step(plain, batch))


@pytest.mark.parametrize("target", [TARGETS[0], TARGETS[3]], indirect=True)
def test_under_autocast_the_error_is_at_most_twice_torchs(target):
    plain, batch = model_of("llama", initializer_range=0.2), batch_of(300)
    _, exact = step(plain, batch)  # in float64 its masked rows are NaN
    with torch.autocast(target[1], torch.bfloat16, cache_enabled=False):
        errors = [(step(each, batch)[1] - exact).norm() for each in (fuse(plain), plain)]
    assert errors[0] <= 2 * errors[1]


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "t5"])
def test_no_pairs_are_stored_though_a_weight_is_as_large(programs, family):
    length = 800
    model = model_of(family, vocab_size=length**2 // 16, attention_dropout=0.1, attn_pdrop=0.1).base_model
    if family == "t5":
        model = model.encoder
    batch = batch_of(length)
    with stored.watched() as sizes:
        fuse(model)(batch["input_ids"], attention_mask=batch["attention_mask"])[0].sum().backward()
    results = [math.prod(x.shape) for program in programs for x in program.outputs]
    assert max(results + sizes.whole) < length**2 / 2


def test_layers_share_their_programs(programs):
    counts = []
    for layers in (3, 9):
        programs.clear()
        step(fuse(model_of("llama", num_hidden_layers=layers)), batch_of(400))
        counts.append(len({tuple((x.shape, x.dtype) for x in (*p.inputs, *p.outputs)) for p in programs}))
    assert counts[0] == counts[1]


def test_explain_shows_the_attention_of_all_layers():
    fused = fuse(model_of("llama", hidden_size=64, head_dim=32))
    text = fused.explain(**batch_of(1024), target="triton", capability=90)
    assert "attention ->" in text.partition("2 times:")[2]


def test_a_loss_alone_stores_no_logits(programs):
    model, batch = model_of("llama", vocab_size=20_000), batch_of(500)
    with stored.watched() as sizes:
        fuse(lambda: model(**batch).loss)().backward()
    results = [math.prod(x.shape) for program in programs for x in program.outputs]
    assert max(results + sizes.whole) <= model.lm_head.weight.numel()


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpoints_change_no_number_even_with_dropout(is_reentrant):
    model, batch = model_of("gpt2", attn_pdrop=0.2, resid_pdrop=0.2), batch_of(300, is_padded=False)
    torch.manual_seed(1)
    expected = step(fuse(model), batch)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    torch.manual_seed(1)
    assert_close(step(fuse(model), batch), expected)


def test_all_that_it_returns_is_the_plain_models():
    plain, batch = model_of("llama"), batch_of(150)
    asked = {"output_attentions": True, "output_hidden_states": True}
    actual, expected = (each(**batch, **asked) for each in (fuse(plain), plain))
    assert type(actual) is type(expected)
    for name in ("loss", "logits", "attentions", "hidden_states"):
        assert_close(actual[name], expected[name])


def test_it_generates_and_saves(tmp_path):
    fused, tokens = fuse(plain := model_of("llama").eval()), torch.randint(3, 50, (1, 20))
    generate = functools.partial(type(plain).generate, inputs=tokens, max_new_tokens=3, do_sample=False)
    assert_close(generate(fused), generate(plain))
    fused.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert_close(loaded.state_dict(), plain.state_dict())


def test_a_mask_that_vmap_makes_is_not_stored():
    masks, length = transformers.masking_utils, 1000
    documents, padding = torch.arange(length)[None] // 300, torch.rand(1, length) > 0.1
    rule = masks.and_masks(masks.causal_mask_function, masks.packed_sequence_mask_function(documents))

    def attend(x):
        sizes = {"batch_size": 1, "q_length": length, "kv_length": length}
        mask = masks.eager_mask(**sizes, mask_function=rule, attention_mask=padding, use_vmap=True)
        return (x @ x.mT + mask).softmax(-1) @ x

    x = torch.randn(1, 2, length, 4)
    with lazyops.options(backend="c"):
        result, size = stored.largest_allocation(lambda: fuse(attend)(x))
    assert_close(result, attend(x))
    assert size < length**2 / 2
