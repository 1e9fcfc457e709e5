"""all-MiniLM-L6-v2 on one thread, loaded at import. $MODEL and $TOKENIZER are its files."""

import os

# Its telemetry starts a thread and opens a database at import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
import tokenizers

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = options.inter_op_num_threads = 1
session = onnxruntime.InferenceSession(os.environ["MODEL"], options)
definition = tokenizers.Tokenizer.from_file(os.environ["TOKENIZER"])
definition.padding = None
tokenizer = definition.compile()


def embed(text):
    encoded = tokenizer.encode(text)
    inputs = {
        "input_ids": [encoded.ids],
        "attention_mask": [encoded.attention_mask],
        "token_type_ids": [encoded.type_ids],
    }
    return session.run(None, inputs)[0][0].mean(axis=0).tolist()
