//! What `/metrics` tells Prometheus.

use std::collections::HashMap;
use std::time::Duration;

use prometheus::core::Collector;
use prometheus::{
    CounterVec, GaugeVec, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry,
    Result, TextEncoder, exponential_buckets,
};

use crate::model::Sample;

pub struct Metrics {
    requests: IntCounterVec,
    seconds: HistogramVec,
    pub rows: IntCounter,
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let seconds = HistogramOpts::new(
            "oxteam_request_seconds",
            "The time from a request's head to its answer.",
        );
        Ok(Self {
            requests: IntCounterVec::new(
                Opts::new("oxteam_requests_total", "Requests that were answered."),
                &["route", "code"],
            )?,
            seconds: HistogramVec::new(
                seconds.buckets(exponential_buckets(25e-6, 2.0, 19)?),
                &["route"],
            )?,
            rows: IntCounter::new("oxteam_rows_total", "Rows that were scored.")?,
        })
    }

    pub fn count(&self, route: &str, code: &str, time: Duration) {
        self.requests.with_label_values(&[route, code]).inc();
        self.seconds.with_label_values(&[route]).observe(time.as_secs_f64());
    }

    /// The text of its own metrics, and of the `samples`.
    pub fn render(&self, samples: &[Sample]) -> Result<String> {
        let (mut counters, mut gauges) = (HashMap::new(), HashMap::new());
        for Sample { name, help, column, value } in samples {
            let (opts, column) = (Opts::new(*name, *help), column.as_slice());
            let labels = &["column"][..column.len()];
            if name.ends_with("_total") {
                counters
                    .entry(name)
                    .or_insert(CounterVec::new(opts, labels)?)
                    .with_label_values(column)
                    .inc_by(*value);
            } else {
                gauges
                    .entry(name)
                    .or_insert(GaugeVec::new(opts, labels)?)
                    .with_label_values(column)
                    .set(*value);
            }
        }
        let mut all: Vec<Box<dyn Collector>> = vec![
            Box::new(self.requests.clone()),
            Box::new(self.seconds.clone()),
            Box::new(self.rows.clone()),
        ];
        all.extend(counters.into_values().map(|it| Box::new(it) as _));
        all.extend(gauges.into_values().map(|it| Box::new(it) as _));
        let registry = Registry::new();
        all.into_iter().try_for_each(|collector| registry.register(collector))?;
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}
