//! What a job writes beside its results: a report and a trace.

use std::io::{self, Write};
use std::path::PathBuf;

use crate::failure::Result;
use crate::options::RecordOptions;
use crate::trace::Trace;
use crate::write::destination::{Delivery, Destination, print};

/// The report and the trace that were asked for.
pub struct Records {
    report: Option<Destination>,
    trace: Option<Trace>,
}

impl Records {
    /// Checks every file that the job will write, and starts the trace. Also gives the destination of each result.
    pub fn start(results: &[PathBuf], options: &RecordOptions) -> Result<(Vec<Destination>, Self)> {
        let mut checked =
            Destination::check_all(results.iter().chain(&options.report).chain(&options.trace))?;
        let trace = checked.pop_if(|_| options.trace.is_some()).filter(|trace| !trace.is_nowhere());
        let report = checked.pop_if(|_| options.report.is_some());
        Ok((checked, Self { report, trace: trace.map(Trace::start).transpose()? }))
    }

    /// Adds the report and the trace to the results in `delivery`, and puts all of them in place.
    pub fn commit(self, mut delivery: Delivery, figures: &serde_json::Value) -> Result<()> {
        self.deliver(&mut delivery, figures)?;
        delivery.commit()
    }

    /// Then prints a line for a person: on stdout, unless something for a program has gone there.
    pub fn commit_and_say(
        self,
        mut delivery: Delivery,
        figures: &serde_json::Value,
        line: &str,
    ) -> Result<()> {
        self.deliver(&mut delivery, figures)?;
        let stdout_is_taken = delivery.has_printed();
        delivery.commit()?;
        if stdout_is_taken {
            _ = writeln!(io::stderr(), "{line}");
            return Ok(());
        }
        print(&format!("{line}\n"))
    }

    fn deliver(self, delivery: &mut Delivery, figures: &serde_json::Value) -> Result<()> {
        if let Some(destination) = &self.report {
            delivery.write(destination, |out| writeln!(out, "{figures:#}"))?;
        }
        self.trace.map_or(Ok(()), |trace| trace.deliver(delivery))
    }
}
