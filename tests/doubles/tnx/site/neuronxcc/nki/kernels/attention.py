"""Long prompts call these. Their graphs can be built, but the double cannot run them."""


def flash_fwd(): ...


def attention_isa_kernel(): ...
