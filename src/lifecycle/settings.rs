//! The configuration and the options that every command has, resolved once.

use std::path::{Path, PathBuf, absolute};

use anyhow::Result;
use nix::unistd::geteuid;

use super::machine::Machine;
use crate::{
    driver::{
        DEFAULT_LIBRARY, Source,
        simulated::{self, Simulated},
    },
    model::config::Config,
    os::{
        files::{self, Trust},
        log::OrWarn,
    },
    store,
};

/// As they were given.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub config: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
    pub nvml_library: Option<PathBuf>,
    pub simulate: Option<String>,
}

pub struct Settings {
    pub config: Config,
    /// Why `config` is not the site's file as it stands.
    pub config_error: Option<String>,
    pub(super) machine: Machine,
    pub(super) driver: Source,
    pub(super) run_directory: PathBuf,
    pub(super) lasting_directory: PathBuf,
}

impl Settings {
    pub fn load(options: &Options, trust: Trust) -> Result<Self> {
        Self::with(store::load_config(options.config.as_deref(), trust)?, options, trust)
    }

    /// A mistake in the site's file must not reach jobs that are running, or that have no GPU. The
    /// last good one still says which jobs those are.
    pub fn load_or_last_good(options: &Options, trust: Trust) -> Result<Self> {
        let error = match store::load_config(options.config.as_deref(), trust) {
            Ok(config) => return Self::with(config, options, trust),
            Err(error) => error,
        };
        let defaults = Self::with_defaults(options, trust)?;
        let config = store::last_good_config(&defaults.lasting_directory).unwrap_or_default();
        Ok(Self { config, config_error: Some(format!("{error:#}")), ..defaults })
    }

    /// For work that must not depend on the site's file.
    pub fn with_defaults(options: &Options, trust: Trust) -> Result<Self> {
        Self::with(Config::default(), options, trust)
    }

    fn with(config: Config, options: &Options, trust: Trust) -> Result<Self> {
        let state_dir = options.state_dir.as_deref().map(absolute).transpose()?;
        if let Some(name) = &options.simulate {
            return Self::simulated(config, name, state_dir);
        }
        Ok(Self {
            config,
            config_error: None,
            machine: Machine::Real,
            driver: Source::Library(library(options.nvml_library.as_deref(), trust)?),
            run_directory: state_dir.clone().unwrap_or(store::RUN_DIRECTORY.into()),
            lasting_directory: state_dir.unwrap_or(store::LASTING_DIRECTORY.into()),
        })
    }

    fn simulated(config: Config, name: &str, state_dir: Option<PathBuf>) -> Result<Self> {
        let (node, name) = simulated::load(name)?;
        let parent = state_dir.unwrap_or_else(|| format!("/tmp/gpu-hooks-{}", geteuid()).into());
        files::own_directory(&parent)?;
        // A folder of its own, so that it never meets real grants.
        let directory = parent.join(format!("simulated-{name}"));
        Ok(Self {
            config,
            config_error: None,
            machine: Machine::Simulated(Box::new(node.clone())),
            driver: Source::Simulated(Simulated { node, changes: directory.join("changes.json") }),
            run_directory: directory.clone(),
            lasting_directory: directory,
        })
    }

    /// Also under `enforce = false`, so that a later typo cannot turn enforcement back on.
    pub fn keep_as_last_good(&self) {
        if self.config_error.is_none() {
            store::keep_good_config(&self.lasting_directory, &self.config)
                .or_warn("the configuration is not kept");
        }
    }
}

/// A bare name is for the loader to find. A path must be one that root can trust.
fn library(named: Option<&Path>, trust: Trust) -> Result<PathBuf> {
    let path = named.unwrap_or(Path::new(DEFAULT_LIBRARY));
    if path.components().count() <= 1 {
        return Ok(path.to_owned());
    }
    // A missing library is reported when it is loaded, so that jobs without GPUs still start.
    if let Ok(metadata) = path.metadata() {
        trust.check(path, &metadata)?;
    }
    Ok(absolute(path)?)
}
