"""The model. The pool's template imports this module once, and no web worker imports it."""

import os
from pathlib import Path

# Each of these would start threads, which do not survive a fork.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

FOLDER = Path(os.environ.get("MODEL_DIR", Path(__file__).parent / "minilm"))
LONGEST_TEXT = 256  # in tokens

if not (FOLDER / "onnx/model.onnx").exists():
    raise SystemExit(
        "The model is missing. Download it: hf download Xenova/all-MiniLM-L6-v2 "
        f"onnx/model.onnx tokenizer.json --local-dir {FOLDER}"
    )

options = onnxruntime.SessionOptions()
# The workers use the cores between them.
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(FOLDER / "onnx/model.onnx", options)
tokenizer = Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
tokenizer.enable_padding()
tokenizer.enable_truncation(LONGEST_TEXT)


def embed(texts: list[str]) -> list[list[float]]:
    """For each text, a vector of length 1. Texts with similar meanings get similar vectors."""
    encoded = tokenizer.encode_batch(texts)
    ids = np.array([each.ids for each in encoded], np.int64)
    mask = np.array([each.attention_mask for each in encoded], np.int64)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    (tokens,) = session.run(None, inputs)
    # The mask leaves out the padding, so a text's vector does not depend on its batch.
    sums = (tokens * mask[:, :, None].astype(np.float32)).sum(axis=1)
    return (sums / np.linalg.norm(sums, axis=1, keepdims=True)).tolist()
