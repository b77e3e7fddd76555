"""`longreach serve`"""

import errno
import os
import socket
from typing import Annotated, Any, Literal

import typer
import uvloop
from pydantic import ByteSize, TypeAdapter, ValidationError

from longreach_cli.commands.options import failing_plainly
from longreach_engine import Engine, EngineConfig, StartupError
from longreach_engine.config import Device, DType, KernelChoice, KVType, Quantization, RopeChoice, Speculation
from longreach_engine.system.processes import exec_follower_unless_leader


def _flag(name: str, meaning: str, **settings: Any) -> Any:
    return typer.Option(
        f"--{name}", envvar=f"LONGREACH_{name.upper().replace('-', '_')}", help=meaning, **settings
    )


def _bytes(size: str) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(size))
    except ValidationError:
        raise typer.BadParameter(f"{size!r} is not a size such as 512MiB or 4GB.") from None


def _size(name: str, meaning: str, default: str) -> Any:
    return _flag(name, meaning, parser=_bytes, metavar="SIZE", show_default=default)


def _listen(host: str, port: int) -> socket.socket:
    """Take the port before anything slow. Early connections wait until the model is ready."""
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(
                f"Port {port} is taken. Stop what holds it, or choose another with --port."
            ) from None
        raise StartupError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Check --host and --port."
        ) from None


def serve(
    model: Annotated[str, typer.Argument(envvar="LONGREACH_MODEL", help="A Hugging Face name, or a folder.")],
    host: Annotated[str, _flag("host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _flag("port", "0 takes any free port.", min=0, max=65535)] = 8000,
    api_key: Annotated[
        list[str] | None, _flag("api-key", "Require this key. Repeat it for more; each has its own cache.")
    ] = None,
    adapter: Annotated[str | None, _flag("adapter", "The folder of a PEFT adapter to merge.")] = None,
    device: Annotated[Device, _flag("device", "Where the model runs.")] = "auto",
    dtype: Annotated[DType, _flag("dtype", "The type of weights and KV; auto is bfloat16.")] = "auto",
    quantize: Annotated[
        Quantization, _flag("quantize", "Keep weights in 8 bits, for quicker decoding.")
    ] = "none",
    speculation: Annotated[
        Speculation, _flag("speculation", "Whether to guess tokens from the context.")
    ] = "lookup",
    kernels: Annotated[KernelChoice, _flag("kernels", "auto takes the fastest that can run.")] = "auto",
    threads: Annotated[
        int | None, _flag("threads", "CPU threads for each rank.", show_default="its share of the cores")
    ] = None,
    context_parallel: Annotated[int, _flag("context-parallel", "Ranks that share each sequence's KV.")] = 1,
    tensor_parallel: Annotated[int, _flag("tensor-parallel", "Ranks that share each layer's weights.")] = 1,
    max_context: Annotated[
        int | None,
        _flag("max-context", "The limit on prompt plus reply.", show_default="what the rule reaches"),
    ] = None,
    rope: Annotated[RopeChoice, _flag("rope", "The position rule past the window.")] = "dynamic-ntk",
    rope_factor: Annotated[
        float | None, _flag("rope-factor", "How much the rule scales.", show_default="by the rule")
    ] = None,
    rope_base: Annotated[
        float | None, _flag("rope-base", "RoPE's base.", show_default="the checkpoint's")
    ] = None,
    truncation: Annotated[
        Literal["auto", "disabled"], _flag("truncation", "Whether to cut or refuse an overlong prompt.")
    ] = "auto",
    kv_memory: Annotated[
        int | None, _size("kv-memory", "Memory for KV, such as 4GiB.", "from what is free")
    ] = None,
    kv_dtype: Annotated[KVType, _flag("kv-dtype", "int8 holds nearly twice the tokens.")] = "auto",
    host_cache: Annotated[
        int | None, _size("host-cache", "Host memory for KV, beneath a GPU.", "none")
    ] = None,
    cache_dir: Annotated[
        str | None, _flag("cache-dir", "A folder where KV outlives eviction and restarts.")
    ] = None,
    cache_size: Annotated[
        int | None, _size("cache-size", "The most that the folder may hold.", "16GiB")
    ] = None,
    step_time: Annotated[
        float, _flag("step-time", "Seconds that a step aims to take while it reads prompts.")
    ] = EngineConfig.step_time,
    max_queue: Annotated[int, _flag("max-queue", "Replies running or waiting, at most.", min=1)] = 1024,
    keep_alive: Annotated[
        float, _flag("keep-alive", "Seconds of silence before a stream gets a comment; 0 for never.", min=0)
    ] = 10,
) -> None:
    """Serve a model over an OpenAI-style API."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the engine's
    with failing_plainly():
        if not all(key and key == key.strip() for key in api_key or ()):
            raise StartupError("An --api-key is empty, or starts or ends with a space.")
        config = EngineConfig(
            model=model,
            adapter=adapter,
            device=device,
            dtype=dtype,
            quantize=quantize,
            speculation=speculation,
            kernels=kernels,
            threads=threads,
            context_parallel=context_parallel,
            tensor_parallel=tensor_parallel,
            max_context=max_context,
            rope=rope,
            rope_factor=rope_factor,
            rope_base=rope_base,
            kv_memory=kv_memory,
            kv_dtype=kv_dtype,
            host_cache=host_cache,
            cache_dir=cache_dir,
            cache_size=cache_size,
            step_time=step_time,
        )
        exec_follower_unless_leader(config)
        with _listen(host, port) as listener:
            engine = Engine(config)
            # These are slow to import, so the engine loads meanwhile.
            from longreach_server.app import run
            from longreach_server.service import Settings

            settings = Settings(model, truncation, tuple(api_key or ()), max_queue, keep_alive)
            uvloop.run(run(settings, engine, listener))
