//! Finds and runs the system's C compiler.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::thread;
use std::time::Duration;

use tempfile::TempDir;

use crate::os::{self, is_executable, kill_group, wait_without_reaping};
use crate::{Error, environment, files};

const COMPILE_TIMEOUT: Duration = Duration::from_secs(300);
const VERSION_TIMEOUT: Duration = Duration::from_secs(10);

/// A compiler that takes gcc's options.
#[derive(Clone, Debug)]
pub struct CCompiler {
    path: PathBuf,
    timeout: Duration,
    version: OnceLock<String>,
}

impl CCompiler {
    /// Takes `KEOPSC_CC` if that is set, or else the first of `cc`, `gcc` and `clang` on `PATH`. Runs nothing.
    pub fn find() -> Result<Self, Error> {
        if !os::RUNS_COMPILED_KERNELS {
            return Err(Error::NoCCompiler { reason: "compiled CPU kernels need Linux or macOS".to_owned() });
        }
        match environment::setting("KEOPSC_CC") {
            Some(program) => Self::named(&program).ok_or_else(|| Error::NoCCompiler {
                reason: format!("KEOPSC_CC is {program:?}, which is not a program"),
            }),
            None => ["cc", "gcc", "clang"].into_iter().find_map(Self::named).ok_or_else(|| {
                Error::NoCCompiler { reason: "none of cc, gcc and clang is on PATH".to_owned() }
            }),
        }
    }

    /// The program at this path or, for a bare name, on `PATH`.
    pub fn named(program: impl AsRef<Path>) -> Option<Self> {
        let program = program.as_ref();
        let places = if program.components().count() > 1 {
            vec![std::path::absolute(program).ok()?]
        } else {
            environment::folders("PATH").iter().map(|folder| folder.join(program)).collect()
        };
        let path = places.into_iter().find(|path| is_executable(path))?;
        Some(Self { path, timeout: COMPILE_TIMEOUT, version: OnceLock::new() })
    }

    /// Sets how long the compiler may run before it is killed, in place of five minutes.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Where the program is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The first line that `--version` prints, or `unknown`. The compiler is asked once.
    pub fn version(&self) -> String {
        let ask = || {
            let folder = private_folder().ok()?;
            let log = self.run(folder.path(), &["--version"], self.timeout.min(VERSION_TIMEOUT)).ok()?;
            log.lines().next().map(str::to_owned)
        };
        self.version.get_or_init(|| ask().unwrap_or_else(|| "unknown".to_owned())).clone()
    }

    /// Runs the compiler with these flags, the input, the output and `-lm`, and returns the output's bytes.
    pub fn compile(&self, source: &str, flags: &[String]) -> Result<Vec<u8>, Error> {
        let folder = private_folder()?;
        fs::write(folder.path().join("kernel.c"), source)
            .map_err(|cause| Error::system(format!("write in {}", folder.path().display()), cause))?;
        // Relative names keep the folder's random name out of the library and the log.
        let arguments: Vec<&str> =
            flags.iter().map(String::as_str).chain(["kernel.c", "-o", "kernel.so", "-lm"]).collect();
        let log = self.run(folder.path(), &arguments, self.timeout)?;
        match fs::read(folder.path().join("kernel.so")) {
            Ok(image) if !image.is_empty() => Ok(image),
            _ => {
                Err(Error::Compile { compiler: self.path.clone(), status: "it wrote no output".into(), log })
            }
        }
    }

    /// Runs the compiler in `folder`, and returns what it printed.
    fn run(&self, folder: &Path, arguments: &[&str], timeout: Duration) -> Result<String, Error> {
        // A file, since a pipe could be held open by a daemon that the compiler starts.
        let log_path = folder.join("log");
        let run = || {
            let log = File::create(&log_path)?;
            let mut running = running();
            let child = os::in_own_group(&mut Command::new(&self.path))
                .args(arguments)
                .current_dir(folder)
                .env("TMPDIR", folder)
                .stdin(Stdio::null())
                .stdout(log.try_clone()?)
                .stderr(log)
                .spawn()?;
            running.push((child.id(), folder.to_owned()));
            drop(running);
            Ok((wait_or_kill(child, timeout)?, fs::read(&log_path)?))
        };
        let (status, log) =
            run().map_err(|cause| Error::system(format!("run {}", self.path.display()), cause))?;
        let log = String::from_utf8_lossy(&log).trim().to_owned();
        match status {
            Some(status) if status.success() => Ok(log),
            Some(status) => {
                Err(Error::Compile { compiler: self.path.clone(), status: status.to_string(), log })
            }
            None => Err(Error::CompileTimeout { compiler: self.path.clone(), timeout }),
        }
    }
}

/// The process group and the folder of each compiler that has not been reaped.
fn running() -> MutexGuard<'static, Vec<(u32, PathBuf)>> {
    static RUNNING: Mutex<Vec<(u32, PathBuf)>> = Mutex::new(Vec::new());
    crate::lock(&RUNNING)
}

/// Kills every compiler and removes its files, for a process that is about to end. They have groups of their own, so
/// Ctrl-C does not reach them. Threads that are compiling never return.
pub fn abandon_all() {
    let running = running();
    for (leader, folder) in running.iter() {
        kill_group(*leader);
        wait_without_reaping(*leader);
        _ = fs::remove_dir_all(folder);
    }
    std::mem::forget(running);
}

/// A temporary folder that only the user can enter.
pub(crate) fn private_folder() -> Result<TempDir, Error> {
    let made = files::with_mode(0o700).prefix("keopsc-").tempdir();
    made.map_err(|cause| Error::system("make a temporary folder (TMPDIR says where)", cause))
}

/// Waits for the leader of a process group. At the timeout it kills the group, and gives no status.
fn wait_or_kill(mut child: Child, timeout: Duration) -> io::Result<Option<ExitStatus>> {
    let id = child.id();
    let (waiting, ended) = mpsc::channel::<()>();
    let watchdog = thread::Builder::new().spawn(move || {
        let timed_out = ended.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout);
        if timed_out {
            kill_group(id);
        }
        timed_out
    });
    match watchdog {
        Ok(_) => wait_without_reaping(id),
        Err(_) => kill_group(id),
    }
    drop(waiting);
    let timed_out = watchdog.map(|watchdog| watchdog.join().unwrap_or(false));
    running().retain(|&(leader, _)| leader != id);
    let status = child.wait()?;
    Ok((!timed_out?).then_some(status))
}
