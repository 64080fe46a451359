//! The turns of `generate --chat`, and how the user's reach every rank.

use std::io::{BufRead, IsTerminal, Write};
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::time::Duration;

use girandole_comm::Communicator;
use girandole_models::{LanguageModel, Result};

use crate::inference::Failure;

/// Each turn's role and text.
pub struct Conversation(Vec<(&'static str, String)>);

impl Conversation {
    pub fn new(system: Option<&str>) -> Self {
        Self(system.map(|text| ("system", text.into())).into_iter().collect())
    }

    pub fn add(&mut self, role: &'static str, text: String) {
        self.0.push((role, text));
    }

    pub fn take_back(&mut self) {
        self.0.pop();
    }

    /// The tokens that ask for the next answer. The oldest exchanges are dropped until the context has room for one of
    /// `answer` tokens, or is half empty.
    pub fn prompt(&mut self, model: &LanguageModel, answer: usize, say: impl Fn(&str)) -> Result<Vec<u32>> {
        let first = usize::from(self.0[0].0 == "system");
        loop {
            let tokens = model.tokenizer().conversation_prompt(&self.0)?;
            if tokens.len() + answer.min(model.context() / 2) <= model.context() || self.0.len() < first + 3 {
                return Ok(tokens);
            }
            say("(the context is full, so the oldest exchange is forgotten)");
            self.0.drain(first..first + 2);
        }
    }
}

/// Rank 0's standard input, on every rank.
pub struct Lines {
    comm: Communicator,
    /// Only rank 0 has it.
    read: Option<Receiver<Vec<u8>>>,
}

/// What rank 0 tells the others, before the text of a line.
const WAIT: u8 = 0;
const LINE: u8 = 1;
const END: u8 = 2;

impl Lines {
    pub fn of(comm: &Communicator) -> Self {
        let read = (comm.rank() == 0).then(|| {
            let (sender, receiver) = sync_channel(0);
            let lines = || std::io::stdin().lock().split(b'\n').map_while(Result::ok);
            std::thread::spawn(move || lines().try_for_each(|line| sender.send(line)));
            receiver
        });
        Self { comm: comm.clone(), read }
    }

    pub fn say(&self, notice: &str) {
        if self.read.is_some() {
            let _ = writeln!(std::io::stderr(), "{notice}");
        }
    }

    /// The next line that is not blank. All ranks call this together, and hear from rank 0 many times a second, so
    /// that no deadline passes while the user thinks.
    pub fn next(&self) -> Result<Option<String>, Failure> {
        let mut asks = true;
        loop {
            if std::mem::take(&mut asks) && self.read.is_some() && std::io::stderr().is_terminal() {
                let _ = write!(std::io::stderr(), "> ");
            }
            let own = match self.read.as_ref().map(|read| read.recv_timeout(Duration::from_millis(100))) {
                Some(Ok(line)) => [&[LINE], &line[..]].concat(),
                Some(Err(RecvTimeoutError::Disconnected)) => vec![END],
                Some(Err(RecvTimeoutError::Timeout)) | None => vec![WAIT],
            };
            match self.comm.all_gather_bytes(&own)?[0].split_first() {
                Some((&WAIT, _)) => {}
                Some((&LINE, line)) => {
                    match str::from_utf8(line).map(|text| text.trim_start_matches('\u{feff}').trim()) {
                        Ok("") => asks = true,
                        Ok(text) => return Ok(Some(text.into())),
                        Err(_) => return Err("standard input is not UTF-8".into()),
                    }
                }
                _ => return Ok(None),
            }
        }
    }
}
