//! Jobs on three MPI ranks of one machine.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, mem, thread};

use keopsc::mpi::topology::Color;
use keopsc::mpi::traits::Communicator;
use keopsc::{Args, Device, Engine, Reduce, Reduction};

use crate::support::{BINARY, BOUND, GAUSSIAN, Outcome, Sandbox, assert_close};

/// Shared memory on one machine, with more ranks than cores, and a limit that turns a hang into a failure.
const OPTIONS: &str = "--allow-run-as-root --oversubscribe --bind-to none --host localhost:3 --timeout 120 \
    --mca plm isolated --mca pml ob1 --mca btl self,vader --mca btl_vader_single_copy_mechanism none \
    --mca oob_tcp_if_include lo --mca mpi_yield_when_idle 1 --mca odls_base_sigkill_timeout 0";

fn mpirun(sandbox: &Sandbox) -> Command {
    let mut command = sandbox.program("mpirun");
    // SAFETY: the closure makes system calls only.
    unsafe {
        command.pre_exec(|| {
            leave_the_network();
            Ok(())
        })
    };
    command.args(OPTIONS.split_whitespace());
    command
}

/// `mpirun` listens on every address. Where the system allows it, the loopback is made the only one.
fn leave_the_network() {
    // SAFETY: a request of zeros is valid, and outlives the call that reads it.
    unsafe {
        if libc::unshare(libc::CLONE_NEWNET) == 0 {
            let mut request: libc::ifreq = mem::zeroed();
            request.ifr_name[..2].copy_from_slice(&b"lo".map(|letter| letter as libc::c_char));
            request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
            let socket = libc::socket(libc::AF_INET, libc::SOCK_DGRAM | libc::SOCK_CLOEXEC, 0);
            libc::ioctl(socket, libc::SIOCSIFFLAGS, &request);
        }
    }
}

/// Runs one command line on each rank.
fn on_ranks(sandbox: &Sandbox, lines: [&str; 3]) -> Outcome {
    let mut command = mpirun(sandbox);
    for (line, separator) in lines.into_iter().zip([None, Some(":"), Some(":")]) {
        command.args(separator).args(["-n", "1", BINARY]).args(line.split_whitespace());
    }
    command.output().unwrap().into()
}

#[test]
fn every_reduction_and_a_gradient_match_one_process() {
    let sandbox = Sandbox::new();
    let plain = "Sum Min Max ArgMin ArgMax Min_ArgMin Max_ArgMax LogSumExp Max_SumShiftExp None".split(' ');
    let ranked = "KMin ArgKMin KMin_ArgKMin".split(' ').map(|name| format!("--reduce {name} --k 4"));
    let weighted = "LogSumExp SumSoftMaxWeight Max_SumShiftExpWeight".split(' ');
    let jobs = plain.map(|name| format!("--reduce {name}")).chain(ranked);
    let jobs = jobs.chain(weighted.map(|name| format!("--reduce {name} --weight y")));
    // Two rows leave a rank with none, unless the columns are split.
    let sizes = [(2, 300), (200, 7)];
    let full = env::var_os("KEOPSC_TEST_FULL").is_some();
    for (number, job) in jobs.chain(["--grad x y l".into(), "--reduce LogSumExp --grad y".into()]).enumerate()
    {
        for &(n, m) in if full { &sizes[..] } else { &sizes[number % 2..][..1] } {
            sandbox.gaussian_problem(n, m);
            let line = format!("run {GAUSSIAN} {BOUND} --device interpreter {job}");
            let shared = on_ranks(&sandbox, [&line; 3]);
            assert_close(&shared.numbers(), &sandbox.keopsc(&line).numbers(), 1e-10);
        }
    }
}

#[test]
fn a_fit_and_its_predictions_match_one_process() {
    let sandbox = Sandbox::new();
    sandbox.sine_problem(200);
    let fit =
        "fit --device interpreter --x x.npy --y y.npy --centers 12 --penalty 1e-3 --rtol 1e-10 -o model";
    let predict = "predict --device interpreter model --x 1,2,4,5";
    sandbox.keopsc(fit).succeeds();
    let alone = sandbox.keopsc(predict).numbers();
    assert_eq!(on_ranks(&sandbox, [fit; 3]).succeeds().matches("converged").count(), 1);
    assert_close(&on_ranks(&sandbox, [predict; 3]).numbers(), &alone, 1e-7);
}

#[test]
fn only_the_first_rank_writes() {
    let sandbox = Sandbox::new();
    let expected = sandbox.gaussian_problem(200, 50);
    let line =
        |rank| format!("run {GAUSSIAN} {BOUND} -o {rank}.npy --report {rank}.json --trace {rank}.trace");
    let outcome = on_ranks(&sandbox, [&line(0), &line(1), &line(2)]);
    assert_eq!((outcome.succeeds(), outcome.stderr.matches("different command lines").count()), ("", 1));
    assert_eq!(sandbox.files(), ["0.json", "0.npy", "0.trace", "b.npy", "x.npy", "y.npy"]);
    assert_close(sandbox.load("0.npy").as_slice().unwrap(), &expected, 1e-12);
}

#[test]
fn a_rank_that_fails_ends_the_job_with_its_message() {
    let sandbox = Sandbox::new();
    let line = |rest: &str| format!("run x*y --device interpreter --j y=1,2,3 -o a.npy {rest}");
    let good = line("--i x=1,2");
    let fails = |lines: [&str; 3], code, message| {
        let outcome = on_ranks(&sandbox, lines);
        outcome.fails(code, &[message]);
        assert_eq!(outcome.stderr.matches("error: ").count(), 1, "{}", outcome.stderr);
        assert!(sandbox.files().is_empty());
    };
    fails([&good, &good, &line("--i x=absent.npy")], 2, "rank 2: absent.npy: cannot read");
    fails([&line("--i z=1"); 3], 2, "`x`");
    fails([&line("--i x=-"); 3], 2, "cannot share a pipe");
    // The others have finished by then.
    fails([&line("--i x=1,2 --report /dev/full"); 3], 1, "cannot write /dev/full");
}

#[test]
fn ranks_can_be_kept_apart() {
    let mut sandbox = Sandbox::new();
    sandbox.set("KEOPSC_MPI", "off");
    let line = |rank| format!("run x --device interpreter --i x={rank} -o {rank}.csv");
    on_ranks(&sandbox, [&line(0), &line(1), &line(2)]).prints("");
    assert_eq!(["0.csv", "1.csv", "2.csv"].map(|name| sandbox.read(name)), ["0.0\n", "1.0\n", "2.0\n"]);
}

/// Starts itself on three ranks. Two of them share one job, and the third has another.
#[test]
fn the_library_works_on_a_split_communicator() {
    if env::var_os("OMPI_COMM_WORLD_SIZE").is_none() {
        let sandbox = Sandbox::new();
        let mut command = mpirun(&sandbox);
        command
            .args(["-n", "3"])
            .arg(env::current_exe().unwrap())
            .args(["--exact", thread::current().name().unwrap()]);
        assert_eq!(Outcome::from(command.output().unwrap()).succeeds().matches("1 passed").count(), 3);
        return;
    }
    // Finalising after a failed assertion would wait for the other ranks.
    let universe = mem::ManuallyDrop::new(keopsc::mpi::initialize().unwrap());
    let group = universe.world().rank() / 2;
    let communicator = universe.world().split_by_color(Color::with_value(group)).unwrap();
    let engine = Engine::builder().device(Device::Interpreter).communicator(&communicator).build().unwrap();
    drop(communicator);

    let y: Vec<f64> = (1..=1000 + group).map(f64::from).collect();
    let args = Args::new().i("x", &[1.0, 2.0]).j("y", &y);
    let total: f64 = y.iter().sum();
    let sums = engine.run(&Reduction::sum("x*y").unwrap(), &args).unwrap();
    assert_eq!(sums.as_slice().unwrap(), [total, 2.0 * total]);
    let nearest = Reduction::new(Reduce::ArgMin, "Abs(y-450*x)").unwrap();
    let indices = engine.run_all(&nearest, &args).unwrap().remove(0).into_indices().unwrap();
    assert_eq!(indices.as_slice().unwrap(), [449, 899]);

    drop(mem::ManuallyDrop::into_inner(universe));
    // An engine that outlives MPI fails, where MPI would abort. One that is alone never calls it.
    assert_eq!(engine.run_all(&nearest, &args).is_err(), group == 0);
}
