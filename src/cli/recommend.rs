//! `oxteam recommend`.

use std::path::PathBuf;

use oxteam::{Predictor, Result};

use crate::console;
use crate::saved::LayoutArgs;

#[derive(clap::Args)]
pub struct RecommendArgs {
    /// The folder of a retrieval model, such as OUTPUT/model, or a checkpoint
    model: PathBuf,
    /// A log with the users' events so far, laid out as the training's; - is standard input
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// The number of items for each user
    #[arg(long, default_value_t = 10, value_name = "K")]
    top: usize,
    /// Also recommend items that the user has already had
    #[arg(long)]
    repeats: bool,
    /// Cluster the items, search only the PROBES best clusters for each user, and report the recall
    #[arg(long, value_name = "PROBES", num_args = 0..=1, require_equals = true, default_missing_value = "64")]
    approximate: Option<usize>,
    #[command(flatten)]
    layout: LayoutArgs,
}

pub fn run(args: RecommendArgs) -> Result<()> {
    console::init_logging();
    let mut recommender =
        args.layout.apply(Predictor::builder(args.model)).recommender()?.repeats(args.repeats);
    if let Some(probes) = args.approximate {
        recommender = recommender.approximate(probes)?;
    }
    recommender.recommend_files(args.files, args.top, std::io::stdout()).map(drop)
}
