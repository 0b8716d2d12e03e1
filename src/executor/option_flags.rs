//! The library's options on a command line.

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use crate::error::Result;
use crate::options::{self, Options};

/// A flag for each row of the options table.
#[derive(Clone, Debug, Default)]
pub struct OptionFlags(Vec<(&'static str, String)>);

impl OptionFlags {
    /// The flags over the environment over the defaults.
    pub fn options(&self) -> Result<Options> {
        Ok(Options::from_env_and(&self.0)?)
    }
}

fn flag_id(keyword: &str) -> String {
    format!("option {keyword}")
}

impl Args for OptionFlags {
    fn augment_args(command: Command) -> Command {
        command.args(options::TABLE.iter().map(|entry| {
            let default = entry.default_value();
            let help =
                format!("{} [{}; default: {default:?}]", entry.help.replace('`', ""), entry.accepts().replace('`', ""));
            let flag = Arg::new(flag_id(entry.keyword))
                .long(entry.keyword.replace('_', "-"))
                .aliases(entry.aliases.iter().map(|alias| alias.replace('_', "-")))
                .action(ArgAction::Set)
                .value_name("VALUE")
                .help(help)
                .help_heading("Library options")
                .hide_short_help(!matches!(entry.keyword, "backend" | "num_threads"));
            let is_switch = default.parse::<bool>().is_ok();
            if is_switch { flag.num_args(0..=1).require_equals(true).default_missing_value("true") } else { flag }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for OptionFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |keyword| Some((keyword, matches.get_one::<String>(&flag_id(keyword))?.clone()));
        Ok(Self(options::TABLE.iter().filter_map(|entry| given(entry.keyword)).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}
