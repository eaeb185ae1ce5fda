// What the demo pages share: taking a photo, keeping the view in step with the choices, and saving files.
// A page's own script sets `choices` and calls `refresh()`. It hears of a new photo through the "photo" event.

const choices = {};
const byId = id => document.getElementById(id);
let photo = null; // The one on show: {file, token}.
let queue = Promise.resolve();
let refreshIsQueued = false;

// One request at a time, in order, so that a slow answer can never replace a newer one.
function enqueue(task) {
  queue = queue.then(task).catch(error => { byId("problem").textContent = error.message; });
}

function post(action, query, body) {
  const options = { method: "POST", headers: { "X-Requested-With": "wbdetr" }, body };
  return fetch(`${action}?${new URLSearchParams(query)}`, options).catch(() => {
    throw new Error("The demo does not answer. Is it still running in your terminal?");
  });
}

async function checked(response) {
  if (!response.ok) throw new Error(await response.text());
  return response;
}

async function upload(file) {
  const limit = Number(document.body.dataset.maxMegabytes);
  if (file.size > limit * 1e6) throw new Error(`${file.name} is over ${limit} MB, which is this page's limit.`);
  const contents = await file.arrayBuffer().catch(() => {
    throw new Error(`${file.name} cannot be read. It may be a folder, or have been moved.`);
  });
  document.body.classList.add("busy");
  byId("status").textContent = `Running the model on ${file.name}…`;
  try {
    const token = await (await checked(await post("open", { name: file.name }, contents))).text();
    return { file: new File([contents], file.name), token }; // A copy, in case the user's file goes.
  } finally {
    document.body.classList.remove("busy");
    byId("status").textContent = photo?.file.name ?? "";
  }
}

// Asks about the photo on show. If the server has forgotten it, it is sent again.
async function ask(action, query = {}) {
  const send = () => post(action, { ...query, token: photo.token }, JSON.stringify(choices));
  const response = await send();
  if (response.status !== 410) return checked(response);
  photo = await upload(photo.file);
  return checked(await send());
}

async function show() {
  const view = await (await ask("view")).json();
  Object.assign(byId("picture"), { src: view.picture, alt: `${photo.file.name}: ${view.summary}`, hidden: false });
  byId("placeholder").hidden = true;
  byId("summary").textContent = view.summary;
  byId("lines").textContent = view.lines.join("\n");
}

function refresh() {
  if (refreshIsQueued) return;
  refreshIsQueued = true;
  enqueue(async () => {
    refreshIsQueued = false;
    if (!photo) return;
    await show();
    byId("problem").textContent = "";
  });
}

// A file that is refused leaves the last result as it was.
function take(files) {
  const [file, ...others] = files;
  if (!file) return;
  enqueue(async () => {
    photo = await upload(file);
    byId("status").textContent = file.name;
    byId("problem").textContent = others.length ? `The page takes one photo at a time, and took ${file.name}.` : "";
    for (const button of document.querySelectorAll(".needs-photo")) button.disabled = false;
    document.dispatchEvent(new Event("photo"));
    await show();
  });
}

// A button with `data-kind` saves that file under its `data-name`, in which * stands for the photo's name.
document.addEventListener("click", ({ target: { dataset: { kind, name } } }) => {
  if (!kind) return;
  enqueue(async () => {
    const href = URL.createObjectURL(new Blob([await (await ask("save", { kind })).blob()], { type: "application/octet-stream" }));
    const download = name.split("*").join(photo.file.name.replace(/\.[^.]*$/, ""));
    Object.assign(document.createElement("a"), { href, download }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  });
});

byId("choose").onclick = byId("placeholder").onclick = () => byId("file").click();
byId("file").onchange = ({ target }) => {
  take(target.files);
  target.value = ""; // So that the same file can be chosen again.
};
byId("enlarge").hidden = !document.fullscreenEnabled;
byId("enlarge").onclick = () => byId("stage").requestFullscreen();
byId("shrink").onclick = () => document.exitFullscreen();
document.onpaste = event => take(event.clipboardData.files);
document.ondragover = event => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = event => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  if (!event.dataTransfer.files.length) byId("problem").textContent = "That was not a file. Save the photo, then drop it here.";
  take(event.dataTransfer.files);
};
