//! A placed plan in words: what each step does, where it runs, and why rows move.

mod expression;

use datafusion::common::{JoinType, Result};
use datafusion::physical_expr::LexOrdering;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::union::{InterleaveExec, UnionExec};
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::prelude::SessionConfig;

pub use self::expression::sql;
use crate::exchange::{Feed, Gather, Reason, Receive, Route, Source, Stage};
use crate::expressions::column;
use crate::leaf::{Expr, Leaf, Plan};
use crate::placement::join_type;
use crate::planner::finish;
use crate::runs::{Operator, RunsExec};
use crate::subtotals::Subtotals;

pub fn lines(plan: &Plan, coordinator: &str, config: &SessionConfig, has_run: bool) -> Result<Vec<String>> {
    let mut writer = Writer { lines: vec![own_heading(plan, coordinator)], config, has_run };
    writer.step(plan, None, 1)?;
    Ok(writer.lines)
}

fn own_heading(plan: &Plan, coordinator: &str) -> String {
    if gathers(plan) { format!("On the coordinator ({coordinator})") } else { heading(&[coordinator]) }
}

fn gathers(plan: &Plan) -> bool {
    Gather::of(plan).is_some() || plan.children().into_iter().any(gathers)
}

fn heading(members: &[&str]) -> String {
    match members {
        [member] => format!("On member {member}"),
        _ => format!("On {} members ({})", members.len(), members.join(", ")),
    }
}

struct Writer<'a> {
    lines: Vec<String>,
    config: &'a SessionConfig,
    has_run: bool,
}

impl Writer<'_> {
    /// Adds a line, if there is one, and returns the depth of what lies under it.
    fn line(&mut self, text: Option<String>, depth: usize) -> usize {
        let Some(text) = text else { return depth };
        self.lines.push(format!("{}{text}", "  ".repeat(depth)));
        depth + 1
    }

    /// `gather` is the one that runs the step, unless the coordinator does.
    fn step(&mut self, plan: &Plan, gather: Option<&Gather>, depth: usize) -> Result<()> {
        if let Some(runs) = RunsExec::of(plan) {
            return self.operator(runs.root().as_ref(), runs, gather, depth);
        }
        if let Some(gather) = Gather::of(plan) {
            return self.gather(gather, depth);
        }
        if let (Some(receive), Some(gather)) = (Receive::of(plan), gather) {
            let mut fed = gather.feeds.iter().filter(|feed| feed.number == receive.feed);
            return fed.try_for_each(|feed| self.feed(feed, gather, depth));
        }
        let depth = self.line(describe(plan), depth);
        plan.children().into_iter().try_for_each(|input| self.step(input, gather, depth))
    }

    fn operator(
        &mut self,
        operator: &dyn Operator,
        runs: &RunsExec,
        gather: Option<&Gather>,
        depth: usize,
    ) -> Result<()> {
        let depth = self.line(operator.describe(), depth);
        runs.hashed_for(operator).map(|hashed| self.step(hashed, gather, depth)).transpose()?;
        operator.inputs().into_iter().try_for_each(|input| self.operator(input.as_ref(), runs, gather, depth))
    }

    fn gather(&mut self, gather: &Gather, depth: usize) -> Result<()> {
        let what = match gather.reason {
            Reason::Result => "the finished rows".to_owned(),
            Reason::PartialStates => "partial results, since a group can span partitions".to_owned(),
            Reason::SortedRows => "the sorted rows".to_owned(),
            Reason::TopRows(rows) => format!("at most {} from each member", counted(rows, "row")),
            Reason::Join => "all rows, since the join runs on the coordinator".to_owned(),
            _ => "all rows, since the next step needs them together".to_owned(),
        };
        let depth = self.movement(format!("Gather {what}"), gather.rows_sent(), depth);
        self.stage(&gather.stage, gather, depth)
    }

    fn feed(&mut self, feed: &Feed, gather: &Gather, depth: usize) -> Result<()> {
        let schema = match &feed.source {
            Source::Members(stage) => stage.whole.schema(),
            Source::Input(input) => gather.inputs()[*input].schema(),
        };
        let text = match &feed.route {
            Route::Broadcast => {
                "Broadcast to every member, since that moves fewer rows than a shuffle for the join"
                    .to_owned()
            }
            Route::Deal => {
                "Deal out to the members, since the rows that they are appended to lie there".to_owned()
            }
            Route::Shuffle(columns) => {
                let keys = listed(&columns.iter().map(|&at| column(&schema, at)).collect::<Vec<_>>());
                let (what, why) = match feed.reason {
                    Reason::Partners => ("rows", "the other side of the join is placed by that key"),
                    Reason::PartialStates => ("partial results", "a group can span partitions"),
                    Reason::Groups => ("rows", "a group can span partitions"),
                    Reason::Windows => ("rows", "a window can span partitions"),
                    _ => ("rows", "the join does not follow the affinity"),
                };
                format!("Shuffle {what} by {keys}, since {why}")
            }
        };
        let depth = self.movement(text, feed.rows_sent(), depth);
        match &feed.source {
            Source::Members(stage) => self.stage(stage, gather, depth),
            Source::Input(input) => {
                let input = &gather.inputs()[*input];
                let depth = self.line(Some(own_heading(input, &gather.coordinator_name)), depth);
                self.step(input, None, depth)
            }
        }
    }

    fn movement(&mut self, text: String, rows_sent: u64, depth: usize) -> usize {
        let sent = self.has_run.then(|| format!(" ({} sent)", counted(rows_sent as usize, "row")));
        self.line(Some(text + &sent.unwrap_or_default()), depth)
    }

    fn stage(&mut self, stage: &Stage, gather: &Gather, depth: usize) -> Result<()> {
        let mut names: Vec<&str> = stage.tasks.iter().map(|(_, name, _)| name.as_str()).collect();
        names.sort_unstable();
        let depth = self.line(Some(heading(&names)), depth);
        self.step(&finish(stage.whole.clone(), self.config)?, Some(gather), depth)
    }
}

/// Steps that only compute columns or spread work over threads get no line.
fn describe(plan: &Plan) -> Option<String> {
    let first = plan.fetch().map(|rows| format!(", keeping the first {rows}")).unwrap_or_default();
    let subtotals = Subtotals::of(plan).map(|subtotals| subtotals.original.as_ref());
    if let Some(aggregate) = plan.downcast_ref::<AggregateExec>().or(subtotals) {
        return Some(match aggregate.mode() {
            AggregateMode::Partial => grouping(aggregate, ", in part"),
            AggregateMode::Single | AggregateMode::SinglePartitioned => grouping(aggregate, ""),
            _ => "Merge the partial results".to_owned(),
        });
    }
    if let Some(join_type) = join_type(plan) {
        let name = join_name(join_type);
        return Some(match plan.downcast_ref::<HashJoinExec>() {
            Some(join) => format!("{name} on {}, by hashing", equalities(join.on())),
            None => format!("{name}, by trying every pair"),
        });
    }
    if let Some(filter) = plan.downcast_ref::<FilterExec>() {
        return Some(format!("Keep rows where {}{first}", sql(filter.predicate())));
    }
    if let Some(sort) = plan.downcast_ref::<SortExec>() {
        return Some(format!("Sort by {}{first}", order(sort.expr())));
    }
    if let Some(merge) = plan.downcast_ref::<SortPreservingMergeExec>() {
        // Merging the threads of one sort is part of that sort.
        return (!merge.input().is::<SortExec>())
            .then(|| format!("Merge in order of {}{first}", order(merge.expr())));
    }
    if let Some(limit) = plan.downcast_ref::<GlobalLimitExec>().filter(|limit| limit.skip() > 0) {
        return Some(format!("Skip {}{first}", counted(limit.skip(), "row")));
    }
    if plan.is::<WindowAggExec>() || plan.is::<BoundedWindowAggExec>() {
        return Some("Compute window functions".to_owned());
    }
    if plan.is::<UnionExec>() || plan.is::<InterleaveExec>() {
        return Some("Append".to_owned());
    }
    match plan.fetch() {
        _ if plan.is::<crate::recursion::RecursionExec>() => Some(plan.name().to_owned()),
        _ if plan.children().is_empty() => Some("Produce rows that no table stores".to_owned()),
        Some(rows) => Some(format!("Keep the first {}", counted(rows, "row"))),
        None => None,
    }
}

pub fn join_name(join_type: JoinType) -> &'static str {
    match join_type {
        JoinType::Inner => "Join",
        JoinType::Left | JoinType::Right | JoinType::Full => "Outer join",
        JoinType::LeftAnti | JoinType::RightAnti => "Anti join",
        JoinType::LeftSemi | JoinType::RightSemi | JoinType::LeftMark | JoinType::RightMark => "Semi join",
    }
}

/// `manner` follows the group columns.
pub fn grouping(aggregate: &AggregateExec, manner: &str) -> String {
    let groups = listed(&aggregate.group_expr().input_exprs());
    let start = if groups.is_empty() { "Aggregate".to_owned() } else { format!("Group by {groups}") };
    let functions = aggregate.aggr_expr().iter();
    let functions: Vec<_> = functions
        .map(|function| format!("{}({})", function.fun().name(), listed(&function.expressions())))
        .collect();
    if functions.is_empty() {
        format!("{start}{manner}")
    } else {
        format!("{start}{manner}: {}", functions.join(", "))
    }
}

pub fn equalities<'a>(pairs: impl IntoIterator<Item = &'a (Expr, Expr)>) -> String {
    let terms: Vec<_> =
        pairs.into_iter().map(|(left, right)| format!("{} = {}", sql(left), sql(right))).collect();
    terms.join(" AND ")
}

fn order(ordering: &LexOrdering) -> String {
    let keys = ordering.iter().map(|key| sql(&key.expr) + if key.options.descending { " DESC" } else { "" });
    keys.collect::<Vec<_>>().join(", ")
}

fn listed(exprs: &[Expr]) -> String {
    exprs.iter().map(sql).collect::<Vec<_>>().join(", ")
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A name as it would be written in SQL.
pub fn quoted(name: &str) -> String {
    datafusion::common::utils::quote_identifier(name).into_owned()
}
