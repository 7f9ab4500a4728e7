from contextlib import nullcontext

disable_nrt_load = nullcontext
