//! PyTorch's schedule files: a row for each rank, a cell for each action.

use std::borrow::Cow;

use crate::error::{Result, quote, refuse};
use crate::microbatches::comma_separated;
use crate::{Action, ActionKind, Microbatch, Rank, Schedule, StageId, limits};

/// PyTorch's cells for communication and sharding, which lowering replaces.
const NOT_COMPUTE: [&str; 10] = [
    "SEND_F",
    "SEND_B",
    "RECV_F",
    "RECV_B",
    "WAIT_SEND_F",
    "WAIT_SEND_B",
    "UNSHARD",
    "RESHARD",
    "REDUCE_GRAD",
    "WAIT_REDUCE_GRAD",
];

impl Schedule {
    /// Reads and verifies a schedule in PyTorch's CSV format, also as spreadsheets save it: in UTF-8 or UTF-16, with
    /// any line ends, and with commas, semicolons or tabs between cells that may be quoted, padded or blank.
    pub fn from_csv(bytes: &[u8]) -> Result<Self> {
        if bytes.len() > limits::FILE_BYTES {
            refuse!("schedule", "a schedule file may have {} MiB at most", limits::FILE_BYTES >> 20);
        }
        let text = decode(bytes).replace("\r\n", "\n");
        let (mut rows, mut places) = (Vec::new(), Vec::new());
        for (line, content) in (1..).zip(text.split(['\n', '\r'])) {
            // Excel reads the separator from such a first line.
            if line == 1 && content.trim_matches(is_padding).starts_with("sep=") {
                continue;
            }
            let (mut row, mut columns, mut blank) = (Vec::new(), Vec::new(), true);
            for (column, cell) in (1..).zip(cells(content)).filter(|(_, cell)| !cell.is_empty()) {
                blank = false;
                if read_cell(cell, &mut row).is_none() {
                    refuse!(
                        "schedule",
                        "{}: {} is not an action: write a stage, one of F, B, I and W, and a microbatch, as in 1F3",
                        place(line, column),
                        quote(cell)
                    );
                }
                columns.resize(row.len(), column);
            }
            if !blank {
                rows.push(row);
                places.push((line, columns));
            }
            if rows.len() > limits::RANKS {
                break;
            }
        }
        if rows.is_empty() {
            refuse!("schedule", "the schedule has no actions: write a row for each rank, such as 0F0,0B0");
        }
        Self::infer(rows, &|rank: Rank, index| place(places[rank.0].0, places[rank.0].1[index]))
    }

    /// The schedule in PyTorch's compute-only CSV format.
    pub fn to_csv(&self) -> String {
        self.placement().each_rank().map(|rank| comma_separated(self.actions(rank)) + "\n").collect()
    }
}

fn place(row: usize, column: usize) -> String {
    format!("row {row}, column {column}")
}

/// Bytes that are not text become a replacement character, and so are reported with their cell.
fn decode(bytes: &[u8]) -> Cow<'_, str> {
    let unit = match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes),
    };
    let units: Vec<u16> = bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect();
    String::from_utf16_lossy(&units).into()
}

const SEPARATORS: [char; 3] = [',', ';', '\t'];

fn is_padding(c: char) -> bool {
    c.is_whitespace() || matches!(c, '"' | '\u{feff}')
}

/// A cell holds a separator only between the brackets of an overlapped pair. Splitting on that rule, and not by
/// quotes as a CSV library does, reads such a pair even after a spreadsheet has cut it in two at its semicolon.
fn cells(line: &str) -> impl Iterator<Item = &str> {
    let mut bracketed = false;
    let separates = move |c| {
        bracketed = c == '(' || (bracketed && c != ')');
        !bracketed && SEPARATORS.contains(&c)
    };
    line.split(separates).map(|cell| cell.trim_matches(is_padding))
}

/// Appends the compute of a cell to `row`, or returns `None` if the cell is malformed.
fn read_cell(cell: &str, row: &mut Vec<Action>) -> Option<()> {
    match cell.strip_prefix('(') {
        None => read_action(cell, row),
        Some(rest) => {
            let (pair, _) = rest.split_once(')').filter(|(_, name)| name.trim().eq_ignore_ascii_case("OVERLAP_F_B"))?;
            pair.split(SEPARATORS).try_for_each(|action| read_action(action.trim_matches(is_padding), row))
        }
    }
}

fn read_action(text: &str, row: &mut Vec<Action>) -> Option<()> {
    let (stage, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit())?);
    let (name, microbatch) = rest.split_at(rest.trim_end_matches(|c: char| c.is_ascii_digit()).len());
    let stage = StageId(stage.parse().ok()?);
    if !NOT_COMPUTE.iter().any(|other| other.eq_ignore_ascii_case(name)) {
        let letter = name.parse::<char>().ok()?.to_ascii_uppercase();
        let kind = ActionKind::ALL.into_iter().find(|kind| kind.letter() == letter)?;
        row.push(Action::new(kind, stage, Microbatch(microbatch.parse().ok()?)));
    }
    Some(())
}
