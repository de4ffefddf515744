//! The machine that the stand-in pretends to be.

use std::env;
use std::path::PathBuf;
use std::str::FromStr;

use crate::Status;

#[derive(Clone, Debug)]
pub struct Config {
    /// The memory of each device at the start, in bytes.
    pub devices: Vec<usize>,
    /// The compute capability, as in `sm_90`.
    pub arch: u32,
    pub multiprocessors: u32,
    /// Whether work runs as soon as it is queued.
    pub eager: bool,
    /// A file to which reports are appended.
    pub report_file: Option<PathBuf>,
}

impl Default for Config {
    fn default() -> Self {
        Self { devices: vec![4 << 30], arch: 90, multiprocessors: 4, eager: false, report_file: None }
    }
}

impl Config {
    /// Reads the `STAND_IN_*` variables.
    pub(crate) fn from_env() -> Result<Self, String> {
        failure()?;
        let mut config = Self {
            eager: env::var_os("STAND_IN_EAGER").is_some(),
            report_file: env::var_os("STAND_IN_REPORT").map(PathBuf::from),
            ..Self::default()
        };
        if let Ok(list) = env::var("STAND_IN_DEVICES") {
            let sizes = list.split_terminator(',').map(|size| number("STAND_IN_DEVICES", size));
            config.devices = sizes.collect::<Result<_, _>>()?;
        }
        for (name, field) in
            [("STAND_IN_ARCH", &mut config.arch), ("STAND_IN_SMS", &mut config.multiprocessors)]
        {
            if let Ok(text) = env::var(name) {
                *field = number(name, &text)?;
            }
        }
        Ok(config)
    }
}

/// The call that `STAND_IN_FAIL_AT` dooms, and its error.
pub(crate) fn failure() -> Result<Option<(u64, Status)>, String> {
    const NAME: &str = "STAND_IN_FAIL_AT";
    let Ok(text) = env::var(NAME) else { return Ok(None) };
    Ok(Some(match text.split_once(',') {
        Some((call, code)) => (number(NAME, call)?, Status::from_code(number(NAME, code)?)),
        None => (number(NAME, &text)?, Status::Unknown),
    }))
}

fn number<T: FromStr>(variable: &str, text: &str) -> Result<T, String> {
    text.trim().parse().map_err(|_| format!("{variable} holds `{text}` where a whole number is expected"))
}
