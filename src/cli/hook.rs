//! What the command lines of the prolog and the epilog share: a subcommand for each scheduler.

use clap::{Arg, ArgMatches, Command};

use crate::{
    model::job::Scheduler,
    os::{
        log::{self, OrWarn},
        system::{self, Environment},
    },
    scheduler::{
        adapter::{Invocation, Operands, Subcommand},
        hook_script::{HookScript, find_hook_script},
    },
};

pub fn with_subcommands<'a>(
    command: Command,
    subcommands: impl Iterator<Item = &'a Subcommand>,
) -> Command {
    command.subcommands(subcommands.map(|Subcommand { name, about, operands }| {
        let subcommand = Command::new(name).about(about);
        match operands {
            Operands::None | Operands::Data => subcommand,
            Operands::Optional { name, help } => subcommand.arg(Arg::new(name).help(help)),
        }
    }))
}

/// Under a scheduler's prologue or epilogue, the scheduler supplies what the arguments omit.
pub fn make_arguments_optional(command: Command) -> Command {
    command.arg_required_else_help(false).mut_args(|argument| argument.required(false))
}

/// A hook's arguments, split before the parser sees them. The scheduler has to be known even if
/// parsing fails, since it decides the exit code.
pub struct Arguments {
    /// For the parser.
    pub words: Vec<String>,
    pub subcommand: Option<&'static Subcommand>,
    /// What followed a subcommand that takes [`Operands::Data`].
    pub data: Vec<String>,
    /// The scheduler's prologue or epilogue that has called this process.
    pub script: Option<HookScript>,
}

impl Arguments {
    pub fn read(command: &Command, subcommands: &[(Scheduler, &'static Subcommand)]) -> Self {
        // A job's name need not be UTF-8.
        let mut words: Vec<String> =
            std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
        // The scheduler's name is the first such word that is not an option's value.
        let found = (1..words.len()).find_map(|at| {
            let (_, subcommand) =
                subcommands.iter().find(|(_, subcommand)| subcommand.name == words[at])?;
            (!takes_value(command, &words[at - 1])).then_some((at, *subcommand))
        });
        let data = match found {
            Some((index, Subcommand { operands: Operands::Data, .. })) => {
                // The data begins with a job's id or a stage, never with an option.
                let is_data = |index: &usize| {
                    !words[*index].starts_with('-') && !takes_value(command, &words[index - 1])
                };
                words.split_off((index + 1..words.len()).find(is_data).unwrap_or(words.len()))
            }
            _ => Vec::new(),
        };
        let subcommand = found.map(|(_, subcommand)| subcommand);
        let mut arguments = Self { words, subcommand, data, script: None };
        if !arguments.words.iter().any(|word| word == "--dry-run") {
            arguments.adopt_hook_script(subcommands);
        }
        arguments
    }

    /// If a scheduler's prologue or epilogue has called this process, supplies the subcommand and the
    /// scheduler's arguments where the command line lacks them.
    fn adopt_hook_script(&mut self, subcommands: &[(Scheduler, &'static Subcommand)]) {
        let job_id = self.data.first().map(String::as_str).or(self.find_option_value("--job"));
        let Some(script) = find_hook_script(job_id) else {
            return;
        };
        let found = subcommands.iter().find(|(scheduler, _)| *scheduler == script.scheduler);
        let subcommand = found.map(|(_, subcommand)| *subcommand);
        let get_name =
            |subcommand: Option<&Subcommand>| subcommand.map(|subcommand| subcommand.name);
        if self.subcommand.is_some() && get_name(self.subcommand) != get_name(subcommand) {
            return;
        }
        self.subcommand = subcommand;
        if self.data.is_empty() {
            self.data.clone_from(&script.operands);
        }
        log::divert_messages_to_syslog(script.writes_to_job_output);
        self.script = Some(script);
    }

    /// Returns the value of the option `name`, such as `--job`, even if the arguments are invalid.
    pub fn find_option_value(&self, name: &str) -> Option<&str> {
        let words = self.words.iter().flat_map(|word| word.splitn(2, '='));
        words.skip_while(|word| *word != name).nth(1)
    }

    /// Returns the environment that the scheduler gave the hook.
    pub fn get_environment(&self) -> Environment {
        let mut environment = system::environment();
        environment.extend(self.script.iter().flat_map(|script| script.environment.clone()));
        environment
    }

    /// Clears the environment and leaves the working directory, so that nothing that a submitter
    /// chose can affect a library, a child or a relative path.
    pub fn take_invocation(
        &self,
        matches: &ArgMatches,
        limits_too_low: Option<String>,
    ) -> Invocation {
        let directory = match &self.script {
            Some(script) => script.directory.clone(),
            None => std::env::current_dir().unwrap_or_default(),
        };
        let environment = self.get_environment();
        clear_process_context();
        let operands = self.operands(matches);
        Invocation { operands, environment, directory, limits_too_low, request: None }
    }

    pub fn operands(&self, matches: &ArgMatches) -> Vec<String> {
        match (self.subcommand, matches.subcommand()) {
            (
                Some(Subcommand { operands: Operands::Optional { name, .. }, .. }),
                Some((_, own)),
            ) => own.get_one::<String>(name).into_iter().cloned().collect(),
            _ => self.data.clone(),
        }
    }
}

fn takes_value(command: &Command, word: &str) -> bool {
    command.get_arguments().any(|option| {
        option.get_action().takes_values()
            && option.get_long().is_some_and(|name| word.strip_prefix("--") == Some(name))
    })
}

pub fn clear_process_context() {
    std::env::set_current_dir("/").or_warn("cannot leave the working directory");
    system::take_environment();
}
