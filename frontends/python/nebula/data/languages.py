"""Language codes, with which the tokenizers of NLLB, M2M-100 and mBART mark each text."""

import difflib
from typing import Any

from nebula.data.records import quote, quote_all
from nebula.data.tokenizer import Tokenizer
from nebula.job import Job

_ATTRIBUTES = {"source_language": "src_lang", "target_language": "tgt_lang"}


def set_languages(job: Job, tokenizer: Tokenizer) -> None:
    """Left to itself, such a tokenizer marks both source and target as English."""
    hf = tokenizer.hf
    takes_codes = hasattr(hf, "set_tgt_lang_special_tokens")
    for key, attribute in _ATTRIBUTES.items():
        code = getattr(job.data, key)
        if code is None and takes_codes and hf.src_lang is not None:
            raise tokenizer.error(
                "this model marks each text with its language; set source_language and "
                "target_language under [data] (`nebula init` takes --source-language and "
                f"--target-language). Its codes are {quote_all(_codes(hf))}"
            )
        if code is None:
            continue
        if not takes_codes:
            raise job.error(
                f"data.{key}",
                f"the model's tokenizer has no language codes; remove {key}, and use prefix if "
                "the model expects an instruction",
            )
        if code not in (codes := _codes(hf)):
            near = [other for other in codes if other.startswith(code.lower()[:2])]
            near = difflib.get_close_matches(code, codes) + near or codes
            raise job.error(
                f"data.{key}",
                f"the model has no language {quote(code)}; "
                f"it has codes such as {quote_all(list(dict.fromkeys(near))[:6])}",
            )
        setattr(hf, attribute, code)


def _codes(hf: Any) -> list[str]:
    """NLLB keeps no list. Its codes are the added tokens, as is one that a user has added."""
    listed = getattr(hf, "lang_code_to_id", None)
    others = set(hf.special_tokens_map.values())
    return list(listed or (token for token in hf.get_added_vocab() if token not in others))
