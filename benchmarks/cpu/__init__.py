"""callboard beside its peers on a CPU. Run `python -m benchmarks.cpu --help` (Linux only).

transformers runs in this Python. The other peers, and the models' files in their formats, come from
the folder that `--peers` names. Whatever it lacks is left out, and the report says so.

    llama/bin/       llama.cpp's llama-batched-bench, built for this processor
    ik/bin/          the same program from ik_llama.cpp
    llama-avx2/bin/  builds of those two with nothing newer than AVX2, which `--avx2` runs
    ik-avx2/bin/
    vllm-python      runs a Python that has vLLM's CPU back end, with its cache size and threads set
    ov/bin/python    a Python that has OpenVINO GenAI
    gguf/            {prefix}{format}.gguf, such as Q4_0.gguf and 1.7B-Q4_K_M.gguf
    {prefix}ov-fp16/ a model as `optimum-cli export openvino` writes it, and likewise int8 and int4

`models.py` gives each model's prefix. `benchmarks.features` makes its own GGUF files, with
llama/bin/llama-quantize and with `convert`, a program that runs llama.cpp's convert_hf_to_gguf.py.
"""
