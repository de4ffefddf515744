//! `--trace`: the timeline that the library logs, streamed to a file in the JSON that Perfetto and Chrome open.

use std::fmt::Debug;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Instant;

use serde_json::{Map, Value, json};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

use crate::failure::{Failure, Result};
use crate::write::destination::{Delivery, Destination, cannot_write};
use crate::write::temporary::Temporary;

/// The target of the spans and events that make the timeline.
pub const TIMELINE: &str = "keopsc::timeline";

static SINK: Mutex<Option<Sink>> = Mutex::new(None);

struct Sink {
    out: BufWriter<File>,
    start: Instant,
    /// The first failure, after which nothing more is written.
    written: io::Result<()>,
}

fn sink() -> MutexGuard<'static, Option<Sink>> {
    SINK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A timeline that is being recorded. Like any output, it appears only if the command succeeds.
pub struct Trace {
    destination: Destination,
    /// `None` for a pipe or a device, which gets a copy at the end.
    temporary: Option<Temporary>,
}

impl Trace {
    pub fn start(destination: Destination) -> Result<Self> {
        let open = || {
            let temporary = destination.file().map(Temporary::beside).transpose()?;
            let file =
                temporary.as_ref().map_or_else(tempfile::tempfile, |temporary| temporary.file.try_clone())?;
            let mut out = BufWriter::with_capacity(1 << 16, file);
            let process = json!({"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "keopsc"}});
            let written = write!(out, "{{\"traceEvents\":[\n{process}");
            *sink() = Some(Sink { out, start: Instant::now(), written });
            Ok(temporary)
        };
        let temporary = open().map_err(|error| Failure::input(cannot_write(destination.name(), &error)))?;
        Ok(Self { destination, temporary })
    }

    pub fn deliver(self, delivery: &mut Delivery) -> Result<()> {
        let failed = |error| Failure::job(cannot_write(self.destination.name(), &error));
        let Sink { mut out, written, .. } = sink().take().expect("it was started");
        written.and_then(|()| out.write_all(b"\n]}\n")).map_err(failed)?;
        let mut file = out.into_inner().map_err(|error| failed(error.into_error()))?;
        match self.temporary {
            Some(temporary) => delivery.stage(temporary).map_err(failed),
            None => delivery.write(&self.destination, |out| {
                io::Seek::rewind(&mut file)?;
                io::copy(&mut file, out).map(drop)
            }),
        }
    }
}

/// Adds an event of the calling thread that happened at `time`.
fn record(mut event: Value, time: Instant) {
    static THREADS: AtomicU64 = AtomicU64::new(0);
    thread_local!(static THREAD: std::cell::Cell<u64> = const { std::cell::Cell::new(0) });
    let Some(Sink { out, start, written: written @ Ok(()) }) = &mut *sink() else { return };
    let mut line = String::new();
    if THREAD.get() == 0 {
        THREAD.set(THREADS.fetch_add(1, Relaxed) + 1);
        let args = json!({"name": thread::current().name().unwrap_or("worker")});
        line = format!(
            ",\n{}",
            json!({"ph": "M", "pid": 1, "tid": THREAD.get(), "name": "thread_name", "args": args})
        );
    }
    (event["pid"], event["tid"], event["ts"]) = (1.into(), THREAD.get().into(), microseconds(*start, time));
    *written = write!(out, "{line},\n{event}");
}

fn microseconds(from: Instant, to: Instant) -> Value {
    (to.saturating_duration_since(from).as_nanos() as f64 / 1e3).into()
}

#[derive(Default)]
struct Fields(Map<String, Value>);

impl Visit for Fields {
    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

/// Makes a slice of each span, and a counter of each event that has `live_bytes`.
pub struct Recorder;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Recorder {
    fn on_new_span(&self, attributes: &Attributes, id: &Id, context: Context<S>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        context.span(id).iter().for_each(|span| span.extensions_mut().insert(std::mem::take(&mut fields)));
    }

    fn on_record(&self, id: &Id, values: &Record, context: Context<S>) {
        if let Some(span) = context.span(id)
            && let Some(fields) = span.extensions_mut().get_mut::<Fields>()
        {
            values.record(fields);
        }
    }

    fn on_enter(&self, id: &Id, context: Context<S>) {
        context.span(id).iter().for_each(|span| _ = span.extensions_mut().replace(Instant::now()));
    }

    fn on_exit(&self, id: &Id, context: Context<S>) {
        let Some(span) = context.span(id) else { return };
        let extensions = span.extensions();
        if let (Some(&entered), Some(Fields(args))) = (extensions.get::<Instant>(), extensions.get()) {
            let duration = microseconds(entered, Instant::now());
            record(json!({"ph": "X", "name": span.name(), "dur": duration, "args": args}), entered);
        }
    }

    fn on_event(&self, event: &Event, _: Context<S>) {
        let mut fields = Fields::default();
        event.record(&mut fields);
        if let Some(bytes) = fields.0.get("live_bytes") {
            let place = fields.0.get("device").map_or("host".into(), |device| format!("cuda:{device}"));
            let name = format!("live bytes on {place}");
            record(json!({"ph": "C", "name": name, "args": {"live_bytes": bytes}}), Instant::now());
        }
    }
}
