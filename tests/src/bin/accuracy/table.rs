//! Prints the scores, as the manual shows them.

use crate::figures::Card;
use crate::modes::Mode;
use crate::score::Score;

fn cell(value: Option<f64>) -> String {
    value.map_or("-".to_owned(), |value| format!("{value:.2}"))
}

pub fn print_scores(scores: &[(Mode, Score)]) {
    println!("\nErrors in points of card time, added up over the workloads:\n");
    print_table(
        [
            "Mode",
            "Samples to truth",
            "gpuledger to truth",
            "nvitop to truth",
            "gpuledger to samples",
            "nvitop to samples",
        ],
        scores,
        |score| {
            let peer = score.peer;
            [
                score.samples,
                Some(score.agent.truth),
                peer.map(|peer| peer.truth),
                score.agent.samples,
                peer.and_then(|peer| peer.samples),
            ]
            .map(cell)
            .into()
        },
    );
    println!("\ngpuledger's sums, and its worst workload:\n");
    print_table(
        [
            "Mode",
            "Parts to total, %",
            "Total to samples, %",
            "Worst to samples, points",
            "Unattributed, points",
        ],
        scores,
        |score| {
            vec![
                format!("{:.3}", score.parts_percent),
                format!("{:.3}", score.total_percent),
                cell(score.worst.as_ref().map(|(_, points)| *points)),
                cell(Some(score.unattributed_points)),
            ]
        },
    );
}

fn print_table<const N: usize>(
    titles: [&str; N],
    scores: &[(Mode, Score)],
    cells: impl Fn(&Score) -> Vec<String>,
) {
    let name_width = scores
        .iter()
        .map(|(mode, _)| mode.name.len())
        .max()
        .unwrap_or(0);
    let print_row = |name: &str, cells: Vec<String>| {
        print!("| {name:<name_width$} |");
        for (cell, title) in cells.iter().zip(&titles[1..]) {
            print!(" {cell:>width$} |", width = title.len());
        }
        println!();
    };
    print_row(
        titles[0],
        titles[1..].iter().map(ToString::to_string).collect(),
    );
    print_row("---", vec!["---:".to_owned(); N - 1]);
    scores
        .iter()
        .for_each(|(mode, score)| print_row(mode.name, cells(score)));
}

pub fn print_workloads(cards: &[Card]) {
    for workload in cards.iter().flat_map(|card| &card.workloads) {
        let [truth, sampled, agent, peer] = [
            Some(workload.truth),
            workload.sampled,
            workload.agent,
            workload.peer,
        ]
        .map(cell);
        println!(
            "  {:<28} truth {truth:>6}  samples {sampled:>6}  \
             gpuledger {agent:>6}  nvitop {peer:>6}",
            workload.name
        );
    }
}
