"""Configures structured logs and optional traces."""

import logging
import os
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import structlog
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

tracer = trace.get_tracer("gpufleet")
_W3C = TraceContextTextMapPropagator()


def span(name: str, **attributes: str) -> AbstractContextManager[object]:
    """Starts a span if traces are exported. Even one that goes nowhere costs as much as a short reconcile."""
    return tracer.start_as_current_span(name, attributes=attributes) if _has_endpoint() else nullcontext()


@cache
def _has_endpoint() -> bool:
    return bool(os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"))


def continue_trace(
    name: str, headers: Mapping[str, str], attributes: Mapping[str, str] | None = None
) -> AbstractContextManager[trace.Span]:
    """Starts a span under the one that `traceparent` and `tracestate` name, or else under the current span."""
    parent = _W3C.extract(headers, trace.set_span_in_context(trace.get_current_span()))
    return tracer.start_as_current_span(name, parent, attributes=attributes)


def context_from(headers: Mapping[str, str]) -> Context:
    """Returns the parent that `traceparent` names, for a span that needs its own times."""
    return _W3C.extract(headers)


def trace_headers() -> dict[str, str]:
    """Returns the `traceparent` and `tracestate` with which another process continues the current trace, if any."""
    headers: dict[str, str] = {}
    _W3C.inject(headers)
    return headers


def configure_logs(level: str) -> None:
    """Sends logs to standard error as JSON lines, including those of libraries."""
    shared: list[structlog.typing.Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", key="time"),
        structlog.processors.format_exc_info,
    ]
    render = structlog.processors.JSONRenderer()
    structlog.configure(
        processors=[*shared, render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )
    handler = logging.StreamHandler()
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processor=render, foreign_pre_chain=shared))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)


def configure_traces(service: str) -> None:
    """Exports over OTLP/HTTP when the standard variables name an endpoint. Otherwise the SDK is never loaded."""
    if not _has_endpoint():
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(resource=Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", service)}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
