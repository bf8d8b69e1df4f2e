//! How the demo looks. Progress goes to standard error, only on a terminal, and clears itself.

use std::fmt;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

const INDENT: &str = "    ";
const TICK: Duration = Duration::from_millis(100);

pub fn progress_bar(message: String, rows: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {bar:40} {human_pos} of {human_len} rows");
    ProgressBar::new(rows).with_style(style.expect("the template is valid")).with_message(message)
}

pub async fn spinning<T>(message: &'static str, work: impl Future<Output = T>) -> T {
    let spinner = ProgressBar::new_spinner().with_message(message);
    spinner.enable_steady_tick(TICK);
    work.await
}

pub fn indented(lines: impl IntoIterator<Item = impl fmt::Display>) -> String {
    lines.into_iter().map(|line| format!("{INDENT}{line}\n")).collect()
}

/// A table of text. Columns that start with a digit are aligned to the right.
#[derive(Default)]
pub struct Grid {
    header: Vec<String>,
    rows: Vec<Vec<String>>,
}

impl Grid {
    pub fn new<'a>(header: impl IntoIterator<Item = &'a str>) -> Self {
        Self { header: header.into_iter().map(str::to_owned).collect(), rows: Vec::new() }
    }

    pub fn push<'a>(&mut self, row: impl IntoIterator<Item = &'a str>) {
        self.rows.push(row.into_iter().map(str::to_owned).collect());
    }

    pub fn into_first_column(self) -> Vec<String> {
        self.rows.into_iter().filter_map(|row| row.into_iter().next()).collect()
    }

    fn cell(&self, column: usize, text: &str) -> String {
        let values = self.rows.iter().map(|row| &row[column]);
        let width = values.clone().map(String::len).fold(self.header[column].len(), usize::max);
        let is_number = values.clone().all(|value| value.starts_with(|first: char| first.is_ascii_digit()));
        if is_number { format!("{text:>width$}") } else { format!("{text:<width$}") }
    }
}

impl fmt::Display for Grid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = |row: &Vec<String>| {
            let cells: Vec<_> =
                row.iter().enumerate().map(|(column, text)| self.cell(column, text)).collect();
            cells.join("   ").trim_end().to_owned()
        };
        f.write_str(&indented(std::iter::once(&self.header).chain(&self.rows).map(line)))
    }
}
