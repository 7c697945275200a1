// Starts `klc lsp` when a KL file is opened.
const { workspace } = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

exports.activate = () => {
  const settings = workspace.getConfiguration("kl");
  client = new LanguageClient(
    "kl",
    "KL",
    { command: settings.get("command"), args: ["lsp"] },
    {
      documentSelector: [{ language: "kl" }],
      initializationOptions: { includeDirs: settings.get("includeDirs") },
    },
  );
  return client.start();
};

exports.deactivate = () => client?.stop();
