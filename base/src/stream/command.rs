//! A user's shell command, in a process group that is killed when the command or oxteam ends.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal, kill_process_group};

use super::{TICK, is_transient, wait_for};
use crate::cancel::Cancel;
use crate::error::{Error, ErrorKind, Result};

/// How much of the end of stderr an error quotes.
const STDERR_TAIL: usize = 2000;
/// How long the background processes of a command that has exited get to exit too.
const BACKGROUND_GRACE: Duration = Duration::from_secs(3);

/// A user's command line, with its timeout.
#[derive(Clone)]
pub(super) struct CommandSpec {
    /// What error messages call the command, such as `converter`.
    pub role: &'static str,
    pub text: String,
    /// How long the command may go without reading or writing, and the config key that sets this.
    pub timeout: Duration,
    pub timeout_key: &'static str,
}

pub(super) struct ShellCommand {
    /// The role and the command line, for messages.
    label: String,
    timeout: (Duration, &'static str),
    child: Child,
    group: ProcessGroup,
    /// `None` once every process of the command has closed it.
    stderr: Option<PipeReader>,
    stderr_tail: Vec<u8>,
}

impl ShellCommand {
    /// Starts the command. It gets `path` as `$1`, so that no shell ever parses the path.
    pub fn start(spec: &CommandSpec, path: &Path, stdin: Stdio, stdout: Stdio) -> Result<Self> {
        let label = format!("{} `{}`", spec.role, spec.text.replace('\n', " "));
        let spawn = || -> io::Result<(ProcessGroup, Child, PipeReader)> {
            let (stderr, stderr_end) = io::pipe()?;
            rustix::io::ioctl_fionbio(&stderr, true)?;
            let (group, mut shell) = (ProcessGroup::new()?, shell());
            shell.args(["-c", &spec.text, "sh"]).arg(path);
            shell.stdin(stdin).stdout(stdout).stderr(stderr_end);
            let child = shell.process_group(group.id().as_raw_pid()).spawn()?;
            Ok((group, child, stderr))
        };
        let (group, child, stderr) =
            spawn().map_err(|error| Error::from(error).context(format!("cannot start {label}")))?;
        let timeout = (spec.timeout, spec.timeout_key);
        Ok(Self { label, timeout, child, group, stderr: Some(stderr), stderr_tail: Vec::new() })
    }

    /// Sleeps until one of `fds` is ready or a tick has passed, keeping stderr drained meanwhile.
    pub fn wait_for<const N: usize>(&mut self, fds: [Option<PollFd<'_>>; N]) -> Result<()> {
        let stderr = self.stderr.as_ref().map(|stderr| PollFd::new(stderr, PollFlags::IN));
        let mut fds: Vec<PollFd<'_>> = fds.into_iter().chain([stderr]).flatten().collect();
        // With nothing to watch, the caller is waiting for an exit that is imminent.
        let limit = if fds.is_empty() { Duration::from_millis(1) } else { TICK };
        wait_for(&mut fds, limit)?;
        self.drain_stderr()
    }

    /// Whether the shell has exited.
    pub fn has_exited(&mut self) -> Result<bool> {
        self.drain_stderr()?;
        Ok(self.child.try_wait()?.is_some())
    }

    /// Waits for the command to succeed. An error of `stalled`, called every tick, ends the wait.
    pub fn finish(
        &mut self,
        cancel: &Cancel,
        mut stalled: impl FnMut(&Self) -> Result<()>,
    ) -> Result<()> {
        while !self.has_exited()? {
            cancel.check()?;
            stalled(self)?;
            self.wait_for([])?;
        }
        let exited = Instant::now();
        while self.stderr.is_some() && exited.elapsed() < BACKGROUND_GRACE {
            cancel.check()?;
            self.wait_for([])?;
        }
        let status = self.reap()?;
        if !status.success() {
            return Err(self.error(&format!("failed with {status}")));
        }
        if self.stderr.is_some() {
            tracing::warn!(
                "{} left processes in the background; those still in its process group were stopped",
                self.label
            );
        }
        if !self.stderr_tail.is_empty() {
            let said = String::from_utf8_lossy(&self.stderr_tail);
            tracing::warn!("{} wrote to stderr: {}", self.label, said.trim());
        }
        Ok(())
    }

    /// Fails if the timeout has passed since `last_progress`.
    pub fn check_idle(&self, last_progress: Instant) -> Result<()> {
        let (timeout, key) = self.timeout;
        if last_progress.elapsed() < timeout {
            return Ok(());
        }
        let seconds = timeout.as_secs_f64();
        Err(self
            .error(&format!("made no progress for {seconds} s (raise {key} if it is only slow)")))
    }

    /// An error that quotes the command and the end of its stderr.
    pub fn error(&self, what: &str) -> Error {
        let said = String::from_utf8_lossy(&self.stderr_tail);
        let said = match said.trim() {
            "" => String::new(),
            said => format!("; its stderr: {said}"),
        };
        Error::new(ErrorKind::Command, format!("{} {what}{said}", self.label))
    }

    fn drain_stderr(&mut self) -> Result<()> {
        let mut buffer = [0; 4096];
        // Bounded, so that a command that never stops writing to stderr cannot block the caller.
        for _ in 0..64 {
            let Some(stderr) = &mut self.stderr else { break };
            match stderr.read(&mut buffer) {
                Ok(0) => self.stderr = None,
                Ok(count) => self.stderr_tail.extend(&buffer[..count]),
                Err(error) if is_transient(&error) => break,
                Err(error) => return Err(error.into()),
            }
            self.stderr_tail.drain(..self.stderr_tail.len().saturating_sub(STDERR_TAIL));
        }
        Ok(())
    }

    /// Kills whatever is left of the command, then collects the shell's status.
    fn reap(&mut self) -> io::Result<ExitStatus> {
        self.group.kill();
        // The shell itself may have left the group, through `setsid`.
        self.child.kill()?;
        self.child.wait()
    }
}

impl Drop for ShellCommand {
    fn drop(&mut self) {
        // Reached without `finish` only when the run has already failed for another reason.
        let _ = self.reap();
    }
}

/// A process group whose leader is a shell that kills the group when our end of its stdin closes.
/// So the group ends with this process, even after a SIGKILL.
struct ProcessGroup {
    leader: Child,
}

impl ProcessGroup {
    fn new() -> io::Result<Self> {
        let mut leader = ignoring_warnings("read -r _; kill -s KILL 0");
        leader.process_group(0);
        leader.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self { leader: leader.spawn()? })
    }

    /// The leader is reaped only on drop, so until then no other process can have this id.
    fn id(&self) -> Pid {
        Pid::from_child(&self.leader)
    }

    fn kill(&self) {
        // Fails only when the group is already empty.
        let _ = kill_process_group(self.id(), Signal::KILL);
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.kill();
        let _ = self.leader.wait();
    }
}

/// Our end of a command's standard input, which never blocks.
pub(super) struct StdinPipe {
    pipe: Option<PipeWriter>,
    /// A copy of the command's end. It shows how much is unread, and prevents SIGPIPE.
    read_end: PipeReader,
}

impl StdinPipe {
    /// Returns our end of a new pipe, and the command's end.
    pub fn new() -> io::Result<(Self, Stdio)> {
        let (read_end, pipe) = io::pipe()?;
        rustix::io::ioctl_fionbio(&pipe, true)?;
        let stdin = read_end.try_clone()?.into();
        Ok((Self { pipe: Some(pipe), read_end }, stdin))
    }

    /// Writes as much as fits.
    pub fn try_write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.pipe.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write(bytes) {
            Err(error) if is_transient(&error) => Ok(0),
            written => written,
        }
    }

    /// What to poll for when the pipe is full.
    pub fn writable(&self) -> Option<PollFd<'_>> {
        self.pipe.as_ref().map(|pipe| PollFd::new(pipe, PollFlags::OUT))
    }

    pub fn unread(&self) -> io::Result<u64> {
        Ok(rustix::io::ioctl_fionread(&self.read_end)?)
    }

    pub fn close(&mut self) {
        self.pipe = None;
    }
}

/// Bash where there is one, for `pipefail`: without it `broken | gzip` would succeed.
fn shell() -> Command {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let has_bash = std::env::split_paths(&path).any(|folder| folder.join("bash").is_file());
    let mut shell = ignoring_warnings(r#"exec "$@""#);
    shell.args(if has_bash { &["bash", "-o", "pipefail"][..] } else { &["/bin/sh"] });
    shell
}

/// Slurm sends its warning to every process of a job, and the checkpoint that follows needs the
/// commands alive. Whatever `script` starts inherits that the signals are ignored.
fn ignoring_warnings(script: &str) -> Command {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", &format!("trap '' USR1 USR2; {script}"), "sh"]);
    shell
}
