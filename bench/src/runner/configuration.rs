//! Labeled sets of engine options. The options are not validated here, and are passed unchanged to
//! `stillpoint run`.

use anyhow::Context;
use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use stillpoint::Mode;
use stillpoint_launcher::value_parsers;

/// Maps the long name of each option to its values. A flag has no values.
pub type EngineSettings = BTreeMap<String, Vec<String>>;

/// The options that select and tune a collector, including its barriers and polls in compiled code.
const COLLECTOR_OPTIONS: [&str; 12] = [
    "gc",
    "marking",
    "barrier",
    "cycles",
    "scan-heap",
    "switch-every",
    "heap",
    "nursery",
    "tlab",
    "pause-goal",
    "poll",
    "strip-mine",
];
/// The options of the characterization run, which measures a program's mean object size and survival rate
/// independently of the configurations that are compared. The survival rate needs a nursery of fixed size,
/// since an adaptive one may be promoted without being traced. The object size is measured only with `--audit`.
const CHARACTERIZATION_OPTIONS: [(&str, &[&str]); 3] =
    [("gc", &["precise"]), ("nursery", &["4M"]), ("audit", &[])];
/// The label of the characterization run, in which "traits" means the program's characteristics. It identifies
/// that run in stored results, so it must not change.
const CHARACTERIZATION_LABEL: &str = "its traits";

/// A labeled set of engine options.
#[derive(Clone, Debug, Default)]
pub struct Configuration {
    /// The configuration's name in reports.
    pub label: String,
    /// The engine options.
    pub settings: EngineSettings,
}

/// An option, and the alternative values to compare.
#[derive(Clone, Debug)]
pub struct OptionAxis {
    /// The option's long name.
    pub option: String,
    /// One element for each alternative: the values that it gives the option, or none for a flag.
    pub choices: Vec<Vec<String>>,
}

/// Returns `base_name`, with a numeric suffix if it is in `used_names`, and adds the result to `used_names`.
pub(crate) fn make_unique_name(base_name: &str, used_names: &mut HashSet<String>) -> String {
    let mut name = base_name.to_owned();
    let mut suffix = 1;
    while !used_names.insert(name.clone()) {
        suffix += 1;
        name = format!("{base_name} #{suffix}");
    }
    name
}

impl Configuration {
    /// Splits `LABEL=OPTIONS` into the label and the arguments, by shell quoting rules. If `text` starts
    /// with an option, the whole text is also the label.
    pub fn split_label_and_options(text: &str) -> Result<(String, Vec<String>), &'static str> {
        let (label, options) = if text.starts_with('-') {
            (text, text)
        } else {
            text.split_once('=').ok_or("expected LABEL=OPTIONS, as in 'small=--heap 64M'")?
        };
        let arguments = shlex::split(options).ok_or("a quotation mark is not closed")?;
        Ok((label.trim().to_owned(), arguments))
    }

    /// Returns the Cartesian product of `bases` and `axes`, with unique labels. A base that already sets
    /// an axis's option keeps its value.
    pub fn expand_axes(bases: Vec<Self>, axes: &[OptionAxis]) -> Vec<Self> {
        let mut configurations = bases;
        for axis in axes {
            configurations = configurations.into_iter().flat_map(|base| base.expand_axis(axis)).collect();
        }
        let mut used_labels = HashSet::new();
        for configuration in &mut configurations {
            if configuration.label.is_empty() {
                configuration.label = configuration.get_collector_name();
            }
            configuration.label = make_unique_name(&configuration.label, &mut used_labels);
        }
        configurations
    }

    /// Returns one configuration for each choice of `axis`. Labels name the choice only if there are several.
    fn expand_axis(self, axis: &OptionAxis) -> Vec<Self> {
        if self.settings.contains_key(&axis.option) {
            return vec![self];
        }
        let apply_choice = |values: &Vec<String>| {
            let mut configuration = self.clone();
            configuration.settings.insert(axis.option.clone(), values.clone());
            if axis.choices.len() > 1 {
                let prefix = if axis.option == "gc" { String::new() } else { format!("{}=", axis.option) };
                configuration.label =
                    format!("{} {prefix}{}", self.label, values.join(",")).trim().to_owned();
            }
            configuration
        };
        axis.choices.iter().map(apply_choice).collect()
    }

    /// Returns the options as arguments for `stillpoint run`.
    pub fn to_arguments(&self) -> Vec<String> {
        let mut arguments = Vec::new();
        for (option, values) in &self.settings {
            if values.is_empty() {
                arguments.push(format!("--{option}"));
            } else {
                arguments.extend(values.iter().map(|value| format!("--{option}={value}")));
            }
        }
        arguments
    }

    /// Returns a copy with `option` set to `value`, or set as a flag if `value` is `None`.
    pub(crate) fn with_option(&self, option: &str, value: Option<String>) -> Self {
        let mut configuration = self.clone();
        configuration.settings.insert(option.to_owned(), value.into_iter().collect());
        configuration
    }

    fn get_first_value(&self, option: &str) -> Option<&String> {
        self.settings.get(option)?.first()
    }

    /// Returns the value of `--gc`, or the name of the default collector.
    pub(crate) fn get_collector_name(&self) -> String {
        self.get_first_value("gc").cloned().unwrap_or_else(|| Mode::default().to_string())
    }

    /// Returns the value of `--cache`, which is the only engine option that takes a path.
    pub fn get_cache_path(&self) -> Option<&Path> {
        self.get_first_value("cache").map(Path::new)
    }

    /// Returns a copy with `convert_path` applied to the value of `--cache`.
    pub(crate) fn map_code_cache_path(
        &self,
        convert_path: impl FnOnce(&Path) -> io::Result<PathBuf>,
    ) -> anyhow::Result<Self> {
        let Some(cache_path) = self.get_cache_path() else { return Ok(self.clone()) };
        let mut path = convert_path(cache_path)?;
        // The `./` prefix keeps a name that starts with a dash from being parsed as an option.
        if path.as_os_str().is_empty() || path.as_os_str().as_encoded_bytes().starts_with(b"-") {
            path = Path::new(".").join(path);
        }
        let value = path.to_str().with_context(|| format!("the `--cache` path {path:?} is not UTF-8"))?;
        Ok(self.with_option("cache", Some(value.to_owned())))
    }

    /// Returns whether memory is reclaimed, which is the case unless `--gc` is `none`.
    pub fn has_collector(&self) -> bool {
        self.get_collector_name() != Mode::None.to_string()
    }

    /// Returns the value of `--nursery`, or zero if the nursery has no fixed size.
    pub(crate) fn get_nursery_bytes(&self) -> u64 {
        let Some(value) = self.get_first_value("nursery") else { return 0 };
        value_parsers::parse_byte_size(value).unwrap_or(0) as u64
    }

    /// Returns the settings without [`COLLECTOR_OPTIONS`].
    pub(crate) fn get_non_collector_settings(&self) -> EngineSettings {
        let mut settings = self.settings.clone();
        settings.retain(|option, _| !COLLECTOR_OPTIONS.contains(&option.as_str()));
        settings
    }

    /// Returns the configuration of the characterization run. It keeps this configuration's options, except
    /// those of the collector, `--stress` and `--verify`.
    pub(crate) fn for_characterization(&self) -> Self {
        let mut settings = self.get_non_collector_settings();
        settings.retain(|option, _| option != "stress" && option != "verify");
        for (option, values) in CHARACTERIZATION_OPTIONS {
            settings.insert(option.to_owned(), values.iter().map(|&value| value.to_owned()).collect());
        }
        Self { label: CHARACTERIZATION_LABEL.to_owned(), settings }
    }

    /// Returns whether this configuration uses the collector `mode` and equals `other` in all other options.
    pub(crate) fn is_same_except_mode(&self, other: &Self, mode: Mode) -> bool {
        // Clearing the value of `--gc` on both sides excludes it from the comparison.
        self.get_collector_name() == mode.to_string()
            && self.with_option("gc", None).settings == other.with_option("gc", None).settings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_axis(option: &str, values: &[&str]) -> OptionAxis {
        OptionAxis {
            option: option.into(),
            choices: values.iter().map(|&value| vec![value.into()]).collect(),
        }
    }

    fn get_labels(configurations: &[Configuration]) -> Vec<&str> {
        configurations.iter().map(|configuration| configuration.label.as_str()).collect()
    }

    #[test]
    fn labels_include_only_options_with_several_choices() {
        let axes = [
            create_axis("gc", &["precise", "none"]),
            create_axis("heap", &["1G"]),
            create_axis("poll", &["page", "flag"]),
        ];
        let configurations = Configuration::expand_axes(vec![Configuration::default()], &axes);
        assert_eq!(
            get_labels(&configurations),
            ["precise poll=page", "precise poll=flag", "none poll=page", "none poll=flag"]
        );
        assert_eq!(configurations[3].to_arguments(), ["--gc=none", "--heap=1G", "--poll=flag"]);
        assert!(configurations[2].is_same_except_mode(&configurations[0], Mode::None));
        assert!(!configurations[3].is_same_except_mode(&configurations[0], Mode::None));
    }

    #[test]
    fn base_option_overrides_axis_and_duplicate_labels_are_numbered() {
        let without_collector = Configuration::default().with_option("gc", Some("none".into()));
        let bases = vec![without_collector, Configuration::default()];
        let configurations = Configuration::expand_axes(bases, &[create_axis("gc", &["precise"; 2])]);
        assert_eq!(get_labels(&configurations), ["none", "precise", "precise #2"]);
    }
}
