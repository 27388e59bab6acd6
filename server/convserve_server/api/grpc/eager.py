"""Starting a coroutine at once, like the eager tasks that asyncio has from Python 3.12 on."""

import asyncio
import types
from collections.abc import Coroutine, Generator
from typing import Any, TypeVar

T = TypeVar("T")


def start_now(coroutine: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    """Runs it up to its first wait before returning. The rest runs in a task."""
    outcome = asyncio.Future[T]()
    try:
        first_wait = coroutine.send(None)
    except StopIteration as finished:
        outcome.set_result(finished.value)
        return outcome
    except Exception as error:
        outcome.set_exception(error)
        return outcome

    @types.coroutine
    def resume() -> Generator[Any, None, T]:
        yield first_wait
        return (yield from coroutine)  # type: ignore[no-any-return]

    async def rest() -> T:
        return await resume()

    return asyncio.create_task(rest())
