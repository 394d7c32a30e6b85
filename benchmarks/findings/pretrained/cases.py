"""No model is in both sets. The rules were fitted to `TUNING` alone."""

from functools import partial

from torch import bfloat16, float16

from benchmarks.findings.pretrained import tasks
from benchmarks.findings.pretrained.training import (
    HALF_OVERFLOW,
    HALF_WEIGHTS,
    MIXED_UP,
    ROUNDED_AWAY,
    TOO_FAST,
    TOO_SLOW,
    Case,
)

_minilm = partial(tasks.kinds_of_text, "sentence-transformers/all-MiniLM-L6-v2")
_minilm_halves = partial(tasks.halves, "sentence-transformers/all-MiniLM-L6-v2")
_distilbert = partial(tasks.kinds_of_text, "distilbert/distilbert-base-uncased")
_distilgpt2 = partial(tasks.next_word, "distilbert/distilgpt2")
_flan = partial(tasks.quotation, "google/flan-t5-small")
_dino = partial(tasks.digits, "facebook/dinov2-small", 42)
_resnet = partial(tasks.digits, "microsoft/resnet-50", 64)
_whisper_tiny = partial(tasks.pitches, "openai/whisper-tiny")
_wav2vec = partial(tasks.pitches, "facebook/wav2vec2-base-960h", num_hidden_layers=4)

TUNING = {
    "minilm": Case(_minilm, 5e-5),
    "minilm_halves": Case(_minilm_halves, 2e-5),
    "minilm_in_eval": Case(_minilm, 5e-5, is_in_eval=True),
    "minilm_at_a_high_rate": Case(_minilm, 5e-4, warms_up=True),
    "distilbert": Case(_distilbert, 5e-5, warms_up=True),
    "distilbert_head": Case(_distilbert, 1e-3, optimizes_base=False),
    "distilgpt2": Case(_distilgpt2, 5e-5),
    "flan": Case(_flan, 3e-4),
    "dino": Case(_dino, 1e-5),
    "resnet": Case(_resnet, 1e-3),
    "whisper_tiny": Case(_whisper_tiny, 3e-5),
    "wav2vec": Case(_wav2vec, 1e-4, warms_up=True),
    "minilm_too_fast": Case(_minilm, 5e-3, TOO_FAST),
    "minilm_halves_too_fast": Case(_minilm_halves, 3e-3, TOO_FAST, warms_up=True),
    "distilbert_too_fast": Case(_distilbert, 2e-3, TOO_FAST),
    "distilgpt2_too_fast": Case(_distilgpt2, 5e-3, TOO_FAST),
    "dino_too_fast": Case(_dino, 1e-3, TOO_FAST),
    "wav2vec_too_fast": Case(_wav2vec, 5e-3, TOO_FAST, warms_up=True),
    "minilm_mixed_up": Case(_minilm, 2e-5, MIXED_UP, warms_up=True, mixes_up_labels=True),
    "dino_mixed_up": Case(_dino, 5e-5, MIXED_UP, mixes_up_labels=True),
    "minilm_too_slow": Case(_minilm, 2e-8, TOO_SLOW),
    "minilm_in_bfloat16": Case(_minilm, 1e-5, ROUNDED_AWAY, weights=bfloat16),
    "minilm_in_float16": Case(_minilm, 5e-5, HALF_WEIGHTS, weights=float16),
    "flan_overflows": Case(_flan, 3e-4, HALF_OVERFLOW, autocast=float16),
}

_roberta = partial(tasks.kinds_of_text, "FacebookAI/roberta-base")
_bert = partial(tasks.kinds_of_text, "google-bert/bert-base-cased")
_e5 = partial(tasks.kinds_of_text, "intfloat/e5-small-v2")
_e5_halves = partial(tasks.halves, "intfloat/e5-small-v2")
_mpnet_halves = partial(tasks.halves, "sentence-transformers/all-mpnet-base-v2")
_gpt2 = partial(tasks.next_word, "openai-community/gpt2")
_t5 = partial(tasks.quotation, "google-t5/t5-small")
_flan_base = partial(tasks.quotation, "google/flan-t5-base")
_vit = partial(tasks.digits, "google/vit-base-patch16-224", 32, interpolate_pos_encoding=True)
_whisper_base = partial(tasks.pitches, "openai/whisper-base")

HELD_OUT = {
    "roberta": Case(_roberta, 2e-5, warms_up=True),
    "bert": Case(_bert, 5e-5),
    "bert_frozen": Case(_bert, 3e-3, freezes_base=True),
    "e5_head": Case(_e5, 1e-2, optimizes_base=False),
    "e5_in_eval": Case(_e5, 5e-5, is_in_eval=True),
    "e5_halves": Case(_e5_halves, 5e-5, warms_up=True),
    "e5_in_bfloat16_at_a_high_rate": Case(_e5, 2e-4, weights=bfloat16),
    "mpnet_halves": Case(_mpnet_halves, 2e-5),
    "gpt2": Case(_gpt2, 1e-4, warms_up=True),
    "t5": Case(_t5, 1e-3),
    "vit": Case(_vit, 1e-4),
    "whisper_base": Case(_whisper_base, 3e-5, warms_up=True),
    "roberta_too_fast": Case(_roberta, 5e-4, TOO_FAST),
    "bert_too_fast": Case(_bert, 1e-3, TOO_FAST),
    "e5_too_fast": Case(_e5, 3e-3, TOO_FAST, warms_up=True),
    "e5_halves_too_fast": Case(_e5_halves, 1e-3, TOO_FAST),
    "t5_too_fast": Case(_t5, 5e-2, TOO_FAST),
    "vit_too_fast": Case(_vit, 1e-2, TOO_FAST),
    "whisper_base_too_fast": Case(_whisper_base, 1e-2, TOO_FAST),
    "e5_mixed_up": Case(_e5, 5e-5, MIXED_UP, mixes_up_labels=True),
    "vit_mixed_up": Case(_vit, 5e-5, MIXED_UP, warms_up=True, mixes_up_labels=True),
    "e5_too_slow": Case(_e5, 5e-8, TOO_SLOW),
    "e5_in_bfloat16": Case(_e5, 5e-6, ROUNDED_AWAY, weights=bfloat16),
    "e5_in_float16": Case(_e5, 2e-5, HALF_WEIGHTS, weights=float16),
    "flan_base_overflows": Case(_flan_base, 1e-4, HALF_OVERFLOW, autocast=float16),
}
