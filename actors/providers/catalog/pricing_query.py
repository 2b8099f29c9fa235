"""Print the genai-prices data of one model, or null, given the arguments `PROVIDER MODEL`."""

import sys
from datetime import UTC, datetime
from typing import Any

import msgspec
from genai_prices.data import providers
from genai_prices.types import TieredPrices

from travis.actors.providers.catalog.schema import ModelEntry
from travis.actors.providers.types import Rates


def _look_up_model(provider_id: str, model_id: str) -> ModelEntry | None:
    provider = next(provider for provider in providers if provider.id == provider_id)
    if (model := provider.find_model(model_id, all_providers=providers)) is None:
        return None
    prices = vars(model.get_prices(datetime.now(UTC)))
    tiered_prices = [price for price in prices.values() if isinstance(price, TieredPrices)]
    tier_thresholds = sorted({tier.start for price in tiered_prices for tier in price.tiers})
    rates = _build_rates(prices, 0, tuple(_build_rates(prices, start) for start in tier_thresholds))
    has_price = prices.get("input_mtok") is not None or model.id.endswith(":free")
    return ModelEntry(cost=rates if has_price else None, context_window=model.context_window)


def _build_rates(
    prices: dict[str, Any], token_threshold: int, tiers: tuple[Rates, ...] = ()
) -> Rates:
    def get_rate(name: str, default: float) -> float:
        price = prices.get(f"{name}_mtok")
        if isinstance(price, TieredPrices):
            price = [
                price.base,
                *(tier.price for tier in price.tiers if tier.start <= token_threshold),
            ][-1]
        return default if price is None else float(price)

    input_rate = get_rate("input", 0)
    cache_read_rate, cache_write_rate = (
        get_rate("cache_read", input_rate),
        get_rate("cache_write", input_rate),
    )
    cache_write_1h_rate = get_rate("cache_write_1h", 2 * input_rate)
    return Rates(
        input_rate,
        get_rate("output", 0),
        cache_read_rate,
        cache_write_rate,
        cache_write_1h_rate,
        tiers,
        token_threshold,
    )


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.json.encode(_look_up_model(*sys.argv[1:])))
