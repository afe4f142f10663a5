"""Typesetting the plain-text equations that the decoders carry, as MathML."""

import re
from html import escape

_TOKEN = re.compile(
    r"""(?P<word>[A-Za-z]{2}\w*)                                  # softmax, attn_combine
      | (?P<letter>[^\W\d_ᵀ])(?:_(?P<index>\{[^}]*\}|[^\W_ᵀ]+))?  # α, C_t, s_{t−1}
        (?P<transposed>ᵀ)?
      | (?P<number>\d+(?:\.\d+)?)
      | \S""",
    re.VERBOSE,
)
_GAP = '<mspace width="0.2em"></mspace>'


def math(equation: str) -> str:
    """MathML cannot break a line, so the equation comes in pieces that a line may end between."""
    pieces = re.split(r" (?=[=+] )|(?<=[,;]) ", equation)
    joined = "<wbr>".join(  # the empty row makes a leading + or = space itself as an infix
        f"<math>{'<mrow></mrow>' if number else ''}{_row(piece)}</math>"
        for number, piece in enumerate(pieces)
    )
    return f'<span class="math" role="math" aria-label="{escape(equation)}">{joined}</span>'


def _row(source: str) -> str:
    parts, ended = [], None
    for token in _TOKEN.finditer(source):
        is_operand = token.lastgroup is not None
        if is_operand and ended == token.start() - 1:  # a product, as in Q K
            parts.append(_GAP)
        parts.append(_element(token))
        ended = token.end() if is_operand else None
    return "".join(parts)


def _element(token: re.Match[str]) -> str:
    if token["number"]:
        return f"<mn>{token[0]}</mn>"
    if token["word"] or token[0] == "′":
        return f"<mi>{token[0]}</mi>"
    if not token["letter"]:
        fixed = ' stretchy="false"' if token[0] in "()[]‖" else ""
        return f"<mo{fixed}>{escape(token[0])}</mo>"
    element = f"<mi>{token['letter']}</mi>"
    if token["index"]:
        element = f"<msub>{element}<mrow>{_row(token['index'].strip('{}'))}</mrow></msub>"
    if token["transposed"]:
        element = f'<msup>{element}<mi mathvariant="normal">T</mi></msup>'
    return element
